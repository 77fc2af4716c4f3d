"""Boxes on pictures, and charts in files."""
