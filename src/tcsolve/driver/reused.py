"""A few host columns on a solver's FP64 factors, with none of the ladder's bookkeeping.

It gives the ladder's bits, since it differs only in leaving out a power of two from each column.
"""

import numpy as np

from tcsolve.arrays import Array
from tcsolve.direct.checks import SAFE_RANGE
from tcsolve.driver.kept import KeptLadder
from tcsolve.matrix.inputs.rhs import Trans, from_vectors, to_vectors
from tcsolve.matrix.inputs.validation import result_dtype
from tcsolve.options import Settings
from tcsolve.precision import native
from tcsolve.refinement.backward_error import has_many_columns, target_for

_MODEST = 100  # the exponent of a scale, up to which an x in the safe range shows that nothing left it before


@np.errstate(all="ignore")
def solve_again(ladder: KeptLadder, b: Array, trans: Trans, settings: Settings) -> Array | None:
    """Return x, or None if the ladder has to look at the problem."""
    factorization, is_refined = ladder.factorization, settings.refine != "none"
    if not (factorization and factorization.short and settings.may_be_brief):
        return None
    system = factorization.short.systems[trans != "N"]
    rows, columns = system.rhs_block.scales, system.solution_block.scales
    if system.comm.size > 1 or max(rows.most, columns.most, -rows.least, -columns.least) > _MODEST:
        return None
    dtype = result_dtype(system.a.matrix.local.dtype, b.dtype)
    if (dtype, is_refined) not in factorization.cleared or b.ndim not in (1, 2) or len(b) != system.size:
        return None
    vectors = b[None] if b.ndim == 1 else b.T
    k = len(vectors)
    if dtype.kind == "c":
        vectors = to_vectors(vectors.T, trans, system.dtype)
    if k != 1 and (not k or has_many_columns(system.size, len(vectors))):
        return None

    # Â y = R b
    rhs = np.multiply(vectors, rows.factors, dtype=system.dtype, order="C")
    if is_refined:
        target = settings.tol or target_for(system.size, dtype, from_fp64=True)
        if (result := factorization.short.refine(rhs, trans != "N", target, settings.maxiter)) is None:
            return None
        x = result.x
    else:
        x = system.precondition(rhs)
    # x = C y
    x *= columns.factors
    least, most = SAFE_RANGE[native(dtype).name]
    for square in np.vecdot(x, x).tolist():
        if not least**2 < square.real < most**2:
            return None
    ladder.account.count(len(vectors))
    if dtype.kind == "c":
        x = from_vectors(x, k, trans)
    return (x[0] if b.ndim == 1 else x.T).astype(dtype, order="C", copy=False)
