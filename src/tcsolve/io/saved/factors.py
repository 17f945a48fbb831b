"""The arrays of a saved solver's factors."""

from dataclasses import replace

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device.layout import spans
from tcsolve.driver.kept import KeptLadder
from tcsolve.driver.steps import Factorization
from tcsolve.driver.strategy import Strategy
from tcsolve.factors.cholesky import Cholesky, CholeskyFactors
from tcsolve.factors.lu import LU, LUFactors
from tcsolve.factors.method import Factors, StoredFactors, tall
from tcsolve.factors.qr import QRFactors
from tcsolve.factors.rescaled import Anchored
from tcsolve.factors.scaling import blank_work
from tcsolve.io.saved.archive import Reader, Writer
from tcsolve.io.saved.header import Header, SavedFactors
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.structure import WHOLE, StoredPart
from tcsolve.refinement.systems import Seed

_INDEX = np.dtype(np.int32)
_MOST_EXPONENT = 4096  # twice the range of FP64
_FITTING = 1e-13  # a normwise backward error
_LOWER = StoredPart(None, 0)


def write_factors(writer: Writer, factorization: Factorization) -> None:
    factors, rows, columns = Anchored.of(factorization.factors, factorization.system.a)
    assert isinstance(factors, StoredFactors)
    writer.write_array("row_exponents", rows)
    writer.write_array("column_exponents", columns)
    # Cholesky leaves the other triangle as the memory happened to be.
    writer.write_matrix("factors", factors.work, _LOWER if isinstance(factors, CholeskyFactors) else WHOLE)
    if isinstance(factors, LUFactors):
        writer.write_array("order", factors.order)
    if isinstance(factors, QRFactors):
        writer.write_array("t", factors.gather_t())


def resume(ladder: KeptLadder, reader: Reader, header: Header) -> None:
    """Bring a new ladder for the saved matrix to where the saved one stood."""
    planner, saved = ladder.planner, header.factors
    if header.strategy is None or planner.agree_on_cost(1) is None:  # a grid overlooks cheap structure
        return
    ladder.start_from(header.strategy)
    ladder.account = header.account
    if saved is None:
        return
    planner.placement.may_compact = False  # the file holds a work matrix
    made_by = Strategy((saved.precision,), (saved.method,))
    planner.placement.make_room(made_by)
    planner.placement.require_room(made_by)
    method = replace(planner.placement.choose_method(made_by), was_emulated=saved.emulated)
    a = tall(ladder.matrix)
    with a.device.active():
        rows = _read_exponents(reader, "row_exponents", a.shape[0])
        columns = _read_exponents(reader, "column_exponents", a.shape[1])
        factors = _read_factors(reader, a, saved)
    ladder.take(method, Anchored(factors, rows, columns), saved.stale)
    if ladder.factorization and ladder.factorization.is_fp64 and not _fit_their_matrix(ladder.factorization):
        ladder.start_from(header.strategy)
    # Another grid may scale A otherwise, and then runs the probe again.
    if ladder.factorization and header.grid == (ladder.matrix.rows.ranks, ladder.matrix.columns.ranks):
        diagnostics = ladder.factorization.diagnostics
        diagnostics.inverse_norm, diagnostics.one_solve_suffices = (
            saved.inverse_norm,
            saved.one_solve_suffices,
        )


def _read_exponents(reader: Reader, name: str, size: int) -> Array:
    exponents = reader.read_array(name, (size,), _INDEX)
    with reader.blaming():
        if abs(exponents.astype(int)).max() > _MOST_EXPONENT:
            raise ValueError(f"{name}.npy holds a power of two that no matrix in FP64 needs")
    return exponents


def _fit_their_matrix(factorization: Factorization) -> bool:
    """Whether one solve has a small backward error. FP64 factors are trusted, and no later step asks."""
    system = factorization.system
    with system.device.active():
        g = system.random(Seed.PROBE)
        y = system.precondition(g)
        sizes = system.xp.stack([abs(vector).max() for vector in (g - system.multiply(y), y, g)])
        residual, *others = system.to_host(sizes)
        error = residual / (system.size * sum(others))
        return bool(error <= _FITTING or error <= _FITTING * factorization.factors.measure_growth())


def _read_factors(reader: Reader, a: Matrix, saved: SavedFactors) -> Factors:
    n, device = a.shape[1], a.device
    by_rows = reader.is_by_rows("factors", a.shape, saved.precision.work_dtype(a.dtype))
    work = blank_work(a, saved.precision, saved.panel, by_rows)
    reader.read_matrix("factors", work)
    if issubclass(saved.method, LU):
        order = reader.read_array("order", (n,), _INDEX)
        with reader.blaming():
            if not np.array_equal(np.sort(order), np.arange(n)):
                raise ValueError("order.npy is no permutation")
        return LUFactors(work, device.to_device(order), saved.of_adjoint)
    if issubclass(saved.method, Cholesky):
        return CholeskyFactors(work, [])
    t = reader.read_array("t", (min(saved.panel, n), n), work.dtype)
    blocks = (t[: span.stop - span.start, span].copy() for span in spans(0, n, saved.panel))
    return QRFactors(work, [device.to_device(block) for block in blocks])
