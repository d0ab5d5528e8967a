"""The torch operators that the modules call, with their autograd. Private."""
