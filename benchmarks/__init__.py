"""Timings of the ops beside other libraries. Run them with ``pytest benchmarks``."""
