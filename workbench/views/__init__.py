"""Widgets for Jupyter. Each is also a plain figure."""
