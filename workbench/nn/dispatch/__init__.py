"""Which back end takes a call, and what is remembered of that choice. Private."""
