"""All that we use of other libraries beyond their public interfaces, a module for each."""
