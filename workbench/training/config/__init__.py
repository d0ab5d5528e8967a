"""From a command line, YAML files and Python values to one checked config."""
