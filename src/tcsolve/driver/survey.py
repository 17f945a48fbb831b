"""One pass that scans, scales and rounds a matrix on a GPU.

The scales and the factorization have to be chosen before A has been read, from its edges and first rows.
The pass makes a draft of the work matrix with them. If the choice proves wrong, A is rounded again.
"""

from typing import NamedTuple

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device import device_of
from tcsolve.device.cuda import launch
from tcsolve.device.layout import is_row_major
from tcsolve.driver.analysis import Edges, Findings, draw_test_vectors
from tcsolve.factors.cholesky import Cholesky
from tcsolve.factors.method import Method
from tcsolve.factors.scaling import SAMPLE, Scaled, blank_work, exponents_for, is_sampled, row_exponents
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.structure import WHOLE
from tcsolve.precision import FP32, double


class Plan(NamedTuple):
    rows: Array | None  # the exponents of their scales; None gives each row its own
    test_vectors: Array | None = None  # for Cholesky, whose columns are scaled as its rows are


class Draft(NamedTuple):
    work: Array  # as the `factor` of LU or of Cholesky would have made it
    rows: Array  # the exponents of its scales
    is_for_cholesky: bool

    def serves(self, a: Scaled, method: Method) -> bool:
        if not method.blocking.own_leaf or isinstance(method, Cholesky) != self.is_for_cholesky:
            return False
        # Only the products of the scales matter.
        differences = a.rows.on_host - self.rows, self.is_for_cholesky * self.rows - a.columns.on_host
        return not np.ptp(differences)


def plan_survey(a: Matrix, edges: Edges | None, method: Method) -> Plan | None:
    """Return the likely scales, if the first factorization will take a draft that one pass can make."""
    if not (edges and method.blocking.own_leaf and is_sampled(a)):
        return None
    if edges.may_be_positive:
        return Plan(exponents_for(edges.diagonal.real) // 2, draw_test_vectors(edges.diagonal.real))
    if a.part != WHOLE:
        return None
    sample = row_exponents(Matrix.single(a.local[:SAMPLE], a.device).scan(), has_headroom=True)
    if not np.ptp(sample):
        return Plan(np.full(a.shape[0], sample[0]))
    # A row can find its own scale unless it arrives from the host in pieces.
    return Plan(None) if is_row_major(a.local) or device_of(a.local) is a.device else None


def survey(a: Matrix, plan: Plan, into: Array | None) -> tuple[Findings, Draft]:
    """Read all that is stored of A. The entries of a host array are kept in `into`."""
    device, n, by_rows = a.device, a.shape[0], is_row_major(a.local)
    is_for_cholesky = plan.test_vectors is not None
    # The draft has A's memory order. It is that of Aᴴ if LU gets rows so, or Cholesky a lower triangle.
    work = blank_work(a, FP32, 1, by_rows).local
    is_adjoint = a.part.below == 0 if is_for_cholesky else not by_rows
    sizes, images = device.xp.zeros((2, n)), device.xp.zeros((2, n), double(a.dtype))
    scales = x = None
    if plan.rows is not None:
        scales = np.ldexp(1.0, plan.rows)
        if plan.test_vectors is not None:
            x = device.to_device(np.vstack([plan.test_vectors, scales]).astype(images.dtype))
        scales = device.to_device(scales)
    for i, j, piece in device.pieces(a.local, into):
        given = None if scales is None else scales[i], None if x is None else x[:, j]
        launch.scan(work[i, j], piece, *given, sizes[:, i], images[:, i], is_adjoint)
    maxima, sums = device.to_host(sizes)
    rows = exponents_for(maxima) if plan.rows is None else plan.rows
    findings = Findings(maxima, sums, images if is_for_cholesky else None)
    return findings, Draft(work.T if is_adjoint else work, rows, is_for_cholesky)
