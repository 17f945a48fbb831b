"""Plots of reports, studies and benchmarks. They need the extra ``plots``, and return Matplotlib axes.

A format has the same colour, marker and dash pattern in every plot. A cross marks a failed run, and a
dagger marks an emulated format.
"""

from tcsolve.plots.cells import iteration_map
from tcsolve.plots.curves import convergence
from tcsolve.plots.dots import errors
from tcsolve.plots.times import phases

__all__ = ["convergence", "errors", "iteration_map", "phases"]
