"""Dense linear solves on Tensor Cores, refined to FP64 accuracy.

The names below, and those in the `__all__` of `tcsolve.mpi`, `tcsolve.gallery` and `tcsolve.plots`, are
the public interface. Every other module is private.
"""

import sys

from tcsolve import gallery, mpi, plots
from tcsolve.api.formulas import from_function
from tcsolve.api.pairs import Factored, cho_factor, cho_solve, lu_factor, lu_solve
from tcsolve.api.pickles import register_earlier_names
from tcsolve.api.reuse import factorize, load
from tcsolve.api.solving import lstsq, lstsq_with_report, solve, solve_with_report
from tcsolve.errors import (
    ConvergenceError,
    DeviceUnavailableError,
    NotPositiveDefiniteError,
    ScalingWarning,
    SingularMatrixError,
)
from tcsolve.gradients.graph_breaks import break_graphs_at
from tcsolve.report import Attempt, Report, Status
from tcsolve.solver import Solver
from tcsolve.studies.sweep import study

__version__ = "0.1.0"
__all__ = [
    "Attempt",
    "ConvergenceError",
    "DeviceUnavailableError",
    "NotPositiveDefiniteError",
    "Report",
    "ScalingWarning",
    "SingularMatrixError",
    "Solver",
    "Status",
    "cho_factor",
    "cho_solve",
    "factorize",
    "from_function",
    "gallery",
    "load",
    "lstsq",
    "lstsq_with_report",
    "lu_factor",
    "lu_solve",
    "mpi",
    "plots",
    "solve",
    "solve_with_report",
    "study",
]

break_graphs_at(sys.modules[__name__], gallery, mpi, plots, Solver, Factored, mpi.DistributedMatrix)
register_earlier_names()
