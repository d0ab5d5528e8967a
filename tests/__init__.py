"""A regular package, so that a stray `tests` among a machine's packages cannot take its name."""
