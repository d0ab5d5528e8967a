"""The modules that compute with sparse kernels. Private: the public names are in `workbench.nn`."""
