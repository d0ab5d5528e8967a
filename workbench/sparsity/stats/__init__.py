"""What the masks are doing, and what was done to each weight."""
