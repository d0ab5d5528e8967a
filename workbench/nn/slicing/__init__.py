"""Products in slices, within a memory budget. Private."""
