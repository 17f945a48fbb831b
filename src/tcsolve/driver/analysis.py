"""The first pass over A, and the facts that allow a cheaper factorization.

They only choose the factors. Residuals and the probe use A itself, so a wrong guess costs only time.

On a GPU the pass also scales and rounds A into a *draft* of the work matrix. Its scales and its method are
guessed from the diagonal and the first rows. If the guess proves wrong, A is rounded again.
"""

from typing import NamedTuple

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device import device_of
from tcsolve.device.cuda import launch
from tcsolve.device.layout import spans, strips
from tcsolve.factors.cholesky import Cholesky
from tcsolve.factors.method import Method
from tcsolve.factors.scaling import SAMPLE, Scaled, blank_work, exponents_for, is_sampled, row_exponents
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.structure import WHOLE, Problem
from tcsolve.precision import FP32, U, double

_STRIP = 2048  # rows


class Analysis(NamedTuple):
    """The defaults are what is assumed of a matrix that has not been read."""

    is_finite: bool = True
    may_be_positive: bool = False  # Hermitian, with a positive diagonal
    is_dominant: bool = False  # by rows
    row_maxima: Array = np.empty(0)
    diagonal: Array = np.empty(0)  # its real part


class Edges(NamedTuple):
    """What the diagonal and the first row and column of a dense square matrix show."""

    diagonal: Array
    first_row: Array
    may_be_positive: bool


class Findings(NamedTuple):
    """What the first pass over A has found. It leaves out what would have cost it more than reading."""

    row_maxima: Array
    row_sums: Array | None = None  # of the moduli
    images: Array | None = None  # A times `draw_test_vectors`, on the device


def read_edges(a: Matrix, problem: Problem) -> Edges | None:
    structure = problem.structure
    if problem.is_least_squares or structure.cheap:
        return None
    n = a.shape[0]
    steps, zeros = np.arange(n), np.zeros(n, int)
    edges = a.entries(np.concatenate([steps, zeros, steps]), np.concatenate([steps, steps, zeros]))
    diagonal, row, column = edges.astype(double(a.dtype)).reshape(3, n)
    if a.is_mirrored:
        diagonal = diagonal.real
    is_hermitian = a.is_mirrored or (a.part.mirror is None and np.array_equal(row, column.conj()))
    is_positive = bool(((diagonal.real > 0) & (diagonal.imag == 0)).all())
    return Edges(diagonal, row, structure.kind != "general" and is_hermitian and is_positive)


def analyse(a: Matrix, edges: Edges | None, found: Findings, is_declared_positive: bool) -> Analysis:
    """Read A again only for a fact that its edges and the first pass leave open."""
    is_finite = bool(np.isfinite(found.row_maxima).all())
    if edges is None or not is_finite:
        return Analysis(is_finite, row_maxima=found.row_maxima)
    n, diagonal = a.shape[0], edges.diagonal
    may_be_positive = edges.may_be_positive and (
        a.is_mirrored or _compare_with_adjoint(a, diagonal.real, found.images)
    )

    # Σⱼ |aᵢⱼ| ≤ 2 |aᵢᵢ|, which only LU on a GPU gains by
    most = abs(diagonal) * (1 + n * U)
    is_dominant = a.device.is_gpu and not is_declared_positive and bool((most >= found.row_maxima).all())
    if is_dominant and a.part == WHOLE:
        is_dominant = bool((abs(edges.first_row) / 2).sum() <= most[0])
    if is_dominant:
        sums = found.row_sums
        if sums is None:
            sums = a.device.to_host(a.multiply(a.device.xp.ones((1, n), double(a.dtype)), True)[1])[0]
        is_dominant = bool((sums / 2 <= most).all())
    return a.comm.bcast(Analysis(True, may_be_positive, is_dominant, found.row_maxima, diagonal.real))


def prove_hermitian(a: Matrix) -> bool:
    """Return whether A is known to equal Aᴴ to the last bit. Of a grid or a formula, it is not asked."""
    if a.part != WHOLE or a.comm.size > 1 or a.formula:
        return a.is_mirrored
    with device_of(a.local).active():
        tiles = [(i, j) for i in spans(0, len(a.local), _STRIP) for j in spans(0, i.stop, _STRIP)]
        return all(bool((a.local[i, j] == a.local[j, i].conj().T).all()) for i, j in tiles)


def prove_triangular(a: Matrix) -> bool:
    """Return whether A is known to be zero on one side of its diagonal."""
    if a.part.mirror or 0 in (a.part.below, a.part.above):
        return not a.part.mirror
    if a.formula:
        return False
    home, below, above = device_of(a.local), False, False
    with home.active():
        rows, columns = (home.to_device(axis.indices()) for axis in (a.rows, a.columns))
        for i, j in strips(a.local, home.strip_entries):
            offsets = (rows[i, None] - columns[j]) * (a.local[i, j] != 0)
            below, above = below or bool((offsets > 0).any()), above or bool((offsets < 0).any())
    return not (any(a.comm.allgather(below)) & any(a.comm.allgather(above)))


def draw_test_vectors(diagonal: Array) -> Array:
    """Return D⁻¹ v and D⁻¹ w for two random vectors, where D² is the positive `diagonal`."""
    return np.random.default_rng(len(diagonal)).uniform(-1, 1, (2, len(diagonal))) / np.sqrt(diagonal)


def _compare_with_adjoint(a: Matrix, diagonal: Array, images: Array | None) -> bool:
    """Return whether wᵀ Â v = wᵀ Âᴴ v but for rounding, which takes one pass along the rows of A.

    Â = D⁻¹ A D⁻¹ has a unit diagonal, and no larger entry if it is positive definite.
    """
    vectors = a.device.to_device(draw_test_vectors(diagonal).astype(double(a.dtype)))
    images = a.multiply(vectors)[0] if images is None else images
    # wᵀ Âᴴ v is the conjugate of vᵀ Â w.
    first, second = a.device.to_host((vectors[::-1] * images).sum(axis=1))
    return bool(abs(first - second.conjugate()) <= 4 * len(diagonal) ** 1.5 * U)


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
    if edges and a.formula:
        return Plan(None, draw_test_vectors(edges.diagonal.real) if edges.may_be_positive else None)
    if not (edges and method.blocking.own_leaf and is_sampled(a)) or method.blocking.is_compact:
        return None
    if edges.may_be_positive:
        return Plan(exponents_for(edges.diagonal.real) // 2, draw_test_vectors(edges.diagonal.real))
    if a.part != WHOLE:
        return None
    sample = row_exponents(Matrix.single(a.local[:SAMPLE], a.device).scan(), has_headroom=True)
    if not np.ptp(sample):
        return Plan(np.full(a.shape[0], sample[0]))
    # A row can find its own scale unless it arrives from the host in pieces.
    return Plan(None) if a.is_by_rows or device_of(a.local) is a.device else None


def _survey_formula(a: Matrix, plan: Plan) -> Findings:
    """Every pass computes all of A, so the first finds whatever `analyse` may ask."""
    device, ones = a.device, np.ones((1, a.shape[0]))
    x = ones if plan.test_vectors is None else np.vstack([ones, plan.test_vectors])
    maxima = device.xp.zeros(len(a.local))
    images, sums = a.multiply(device.to_device(x.astype(double(a.dtype))), True, maxima)
    return Findings(device.to_host(maxima), device.to_host(sums[0]), images[1:])


def survey(a: Matrix, plan: Plan, into: Array | None) -> tuple[Findings, Draft | None]:
    """Read all that is stored of A. The entries of a host array are kept in `into`."""
    device, n, by_rows = a.device, a.shape[0], a.is_by_rows
    if a.formula:
        return _survey_formula(a, plan), None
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
