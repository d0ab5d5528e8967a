"""The parity harness: each back end against stock torch on the CPU."""
