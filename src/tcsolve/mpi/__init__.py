"""Matrices distributed over MPI ranks, which `tcsolve.solve`, `lstsq` and `factorize` accept like arrays.

Every function here, and every solve with such a matrix, is collective. An error on one rank is raised on
all of them, and the communicator stays usable. Importing this module does not start MPI.
"""

from tcsolve.matrix.distributed import DistributedMatrix
from tcsolve.mpi.constructors import distribute, from_function, from_local, load
from tcsolve.mpi.saving import save

__all__ = ["DistributedMatrix", "distribute", "from_function", "from_local", "load", "save"]
