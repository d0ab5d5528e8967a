"""The dataflow graph, and the changes of shape or order that are made on it."""
