"""The ops, each under the name that it has in ``csrc/ops``."""
