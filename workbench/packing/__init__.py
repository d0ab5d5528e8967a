"""Packed files and plain exports. docs/export.md describes both."""
