"""What tests share: an independent check of the contract, and matrices of their own making.

No test may depend on one machine's rounding. Two integers in the environment, both 0 by default, help to
find one that does, and the suite should pass whatever they are:

- TCSOLVE_TEST_SEED shifts every seed. It alone changes how factors below FP64 round.
- TCSOLVE_TEST_ULPS seeds a move of each entry by an ulp at most, which changes how FP64 rounds.
"""

import gzip
import os
from pathlib import Path

import numpy as np
import pytest
import scipy.io

from tcsolve import gallery

U = 2.0**-53
ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
LADDER = ("fp16", "fp32", "fp64")
SEED, ULPS = (int(os.environ.get(f"TCSOLVE_TEST_{name}") or 0) for name in ("SEED", "ULPS"))
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the shared test data is absent")


def host(x):
    return x.get() if hasattr(x, "get") else np.asarray(x)


def nudged(a):
    """Return `a`, moved as TCSOLVE_TEST_ULPS asks. Zeros stay, and so does any exact symmetry."""
    if not ULPS or a.dtype.kind not in "fc":
        return a
    rng, moved = np.random.default_rng([ULPS, *a.shape]), a.copy()
    for part in (moved.real, moved.imag) if a.dtype.kind == "c" else (moved,):
        steps = rng.integers(-1, 2, a.shape)
        if a.ndim == 2 and np.array_equal(abs(part), abs(part.T)):
            steps = np.triu(steps) + np.triu(steps, 1).T
        part += np.sign(part) * np.spacing(abs(part)) * steps
    return moved


def normal(*shape, dtype=float, seed=0):
    rng = np.random.default_rng([seed + 1000 * SEED, *shape])
    values = rng.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return nudged(values.astype(dtype))


def with_singular_values(values, m=None, dtype=float, seed=0, hermitian=False):
    n = len(values)
    left = np.linalg.qr(normal(m or n, n, dtype=dtype, seed=seed + 1))[0]
    right = left if hermitian else np.linalg.qr(normal(n, n, dtype=dtype, seed=seed + 2))[0]
    a = (left * values) @ right.conj().T
    return nudged((a + a.conj().T) / 2 if hermitian else a)


def geometric(n, cond, **options):
    return with_singular_values(np.geomspace(1, 1 / cond, n), **options)


def spectrum(*arguments, **options):
    """The gallery's matrix, under both variables."""
    return nudged(gallery.spectrum(*arguments, seed=SEED, **options))


class Tabulated:
    """A formula that looks its entries up, and counts them. It insists on indices of the library `xp`."""

    def __init__(self, a, xp=np):
        self.a, self.xp, self.entries = xp.asarray(a), xp, 0

    def __call__(self, rows, columns):
        assert type(rows) is type(columns) is self.xp.ndarray
        self.entries += len(rows) * len(columns)
        return self.xp.asarray(self.a)[rows[:, None], columns]


def omega(a, x, b):
    """The contract's backward error, in the widest floating type there is."""
    a, x, b = (host(v) for v in (a, x, b))
    wide = np.result_type(a, x, b, np.longdouble)
    a, x, b = a.astype(wide), x.astype(wide).reshape(len(a), -1), b.astype(wide).reshape(len(a), -1)
    rows = np.ldexp(np.longdouble(1), -np.frexp(abs(a).max(axis=1, keepdims=True))[1])
    columns = np.ldexp(np.longdouble(1), -np.frexp(abs(a * rows).max(axis=0))[1])
    a, x, b = a * rows * columns, x / columns[:, None], b * rows
    d = abs(a) @ abs(x) + abs(b)
    s = abs(a).max(axis=1, keepdims=True) * abs(x).max(axis=0)
    d = np.where(d <= 1000 * len(a) * U * (s + abs(b)), d + s, d)
    return float((abs(b - a @ x) / np.where(d == 0, 1, d)).max())


def assert_contract(a, x, b):
    limit = 2.0**-23 if x.dtype.char in "fF" else max(16, len(a) ** 0.5) * U  # singles are rounded last
    assert omega(a, x, b) <= limit


def relative_error(x, exact):
    return abs(host(x) - exact).max() / abs(exact).max()


def collection(role):
    """The rows of the shared index that have this role."""
    if not SHARED.is_dir():
        return []
    names, *rows = (line.split("\t") for line in (SHARED / "matrices/index.tsv").read_text().splitlines())
    return [row for row in (dict(zip(names, values, strict=False)) for values in rows) if row["role"] == role]


def read_matrix(name):
    with gzip.open(SHARED / "matrices" / f"{name}.mtx.gz") as file:
        a = scipy.io.mmread(file, spmatrix=False)
    return nudged(a.toarray() if hasattr(a, "toarray") else a)


def wilkinson(n, dtype=float):
    """The entries of its U grow by 2ⁿ⁻¹, whichever way a tie between pivots would go."""
    a = np.eye(n, dtype=dtype) - 0.99 * np.tri(n, k=-1)
    a[:, -1] = 1 + abs(normal(n)) / 10
    return a
