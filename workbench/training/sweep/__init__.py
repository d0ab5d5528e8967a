"""`-m`: many runs from one command line."""
