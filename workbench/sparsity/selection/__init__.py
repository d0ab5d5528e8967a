"""Which weights are pruned, to which pattern and how far."""
