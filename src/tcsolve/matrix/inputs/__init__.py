"""The caller's arguments: arrays of any library, SciPy's rules for types, and the shapes of b and x."""
