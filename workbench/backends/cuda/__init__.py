"""The back ends for 2:4 tensor cores, and the timed choice among them."""
