"""The public functions: solves, reusable solvers, SciPy's pairs, and their derivatives."""
