"""Products with the Hermitian matrix that one triangle of a host array stands for, which read only that."""

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device.cpu.host import CPU, bind
from tcsolve.device.layout import describe, is_row_major, spans, uplo


def multiply(a: Array, lower: bool, conjugate: bool, x: Array) -> Array:
    """Return A x or Ā x by BLAS, whose long sums round too much for a residual."""
    by_rows, ld = describe(a)
    is_complex = a.dtype.kind == "c"
    flips = is_complex and conjugate != by_rows  # BLAS sees a row-major array as Aᵀ = Ā
    x, y = np.ascontiguousarray(x.conj() if flips else x), np.zeros(x.shape, x.dtype)
    for source, target in zip(x, y, strict=True):
        matrix = uplo(lower, by_rows), len(a), 1.0, a, ld
        bind("hemv" if is_complex else "symv", a.dtype, *matrix, source, 1, 0.0, target, 1)()
    return y.conj() if flips else y


def multiply_with_magnitude(a: Array, lower: bool, conjugate: bool, x: Array) -> tuple[Array, Array]:
    """Return A x or Ā x, and |A||x|. Each strip serves for its mirror image too, while it is in cache."""
    if not is_row_major(a):
        a, lower, conjugate = a.T, not lower, not conjugate
    n, x, size = len(a), x.conj() if conjugate else x, abs(x)
    y, z = np.zeros(x.shape, x.dtype), np.zeros(x.shape)
    for rows in spans(0, n, max(16, CPU.strip_entries // n)):
        beside = slice(0, rows.start) if lower else slice(rows.stop, n)
        corner = np.tril(a[rows, rows], -1) if lower else np.triu(a[rows, rows], 1)
        for columns, strip in (beside, a[rows, beside]), (rows, corner):
            moduli = abs(strip)
            # y₁ += S x₂, and y₂ += Sᴴ x₁
            y[:, rows] += np.vecdot(x[:, None, columns].conj(), strip)
            if a.dtype.kind == "c":  # a complex product of NumPy's BLAS would start its threads
                y[:, columns] += np.einsum("ci,ij->cj", x[:, rows].conj(), strip).conj()
            else:
                y[:, columns] += (x[:, None, rows] @ strip)[:, 0]
            z[:, rows] += np.vecdot(size[:, None, columns], moduli)
            z[:, columns] += (size[:, None, rows] @ moduli)[:, 0]
    # The diagonal comes last, since it is often the largest term.
    diagonal = a.diagonal().real
    y += diagonal * x
    return y.conj() if conjugate else y, z + abs(diagonal) * size
