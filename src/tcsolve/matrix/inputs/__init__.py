"""What the caller passes: arrays of any library, SciPy's rules for types, and the layout of b."""
