"""What a run measures, and how that reaches its directory and the terminal."""
