"""Compiles kernels/, caches the result and loads it. Private."""
