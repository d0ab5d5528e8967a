"""Runs the model on the user's batches, for methods that look at data."""
