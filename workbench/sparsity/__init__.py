"""The Sparsifier and its parts. Private: the public names are in `workbench`."""
