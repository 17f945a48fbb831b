"""The CPU as a device: SciPy's BLAS and LAPACK, and an emulation of the Tensor Core formats."""
