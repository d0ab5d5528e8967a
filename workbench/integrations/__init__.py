"""Callbacks for other libraries' training loops. See docs/frameworks.md."""
