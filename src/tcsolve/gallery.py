"""Test matrices for studies and benchmarks.

Each function returns a new C-ordered array of order `n`, and takes these arguments:

- `dtype` is float32, float64, complex64 or complex128. Entries are computed in double precision.
- `seed` selects a random matrix, which is the same on every device up to rounding errors.
- `device` is None or ``"cpu"`` for a NumPy array, and ``"cuda"`` or ``"cuda:N"`` for a CuPy array that is
  computed on that GPU.

For large `n`, building a matrix is cheaper than factoring it, and needs little workspace.
"""

import math
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import DTypeLike

from tcsolve.arrays import Array
from tcsolve.options import require_count, require_one_of
from tcsolve.studies.assembly import Assembly, diagonal, require_real
from tcsolve.studies.boundary_elements import default_wavenumber, scattering, sphere, squared_distances
from tcsolve.studies.randomness import Unitary, normal_rows

__all__ = [
    "badly_scaled",
    "dominant",
    "gaussian",
    "gaussian_process",
    "helmholtz",
    "pivot_growth",
    "singular",
    "spectrum",
]

_Kind = Literal["log-uniform", "clustered", "arithmetic", "geometric"]


def gaussian(n: int, *, dtype: DTypeLike = float, seed: int = 0, device: str | None = None) -> Any:
    """Return a matrix of independent normal entries of mean 0 and variance 1.

    Its condition number grows like `n`, and so low-precision factors need more iterations as `n` grows.
    The arguments are described in `tcsolve.gallery`.
    """
    job = Assembly(n, dtype, seed, device)
    return job.build(normal_rows(job))


def dominant(n: int, *, dtype: DTypeLike = float, seed: int = 0, device: str | None = None) -> Any:
    """Return a Gaussian matrix whose diagonal is enlarged to make it strictly diagonally dominant by rows.

    This is the easiest case: the matrix is well conditioned, and LU is stable without pivoting.
    The arguments are described in `tcsolve.gallery`.
    """
    job = Assembly(n, dtype, seed, device)
    normal = normal_rows(job)

    def rows(i: Array) -> Array:
        a = normal(i)
        a[diagonal(i)] = abs(a).sum(axis=1) + 1
        return a

    return job.build(rows)


def spectrum(
    n: int,
    kind: _Kind,
    cond: float,
    *,
    positive: bool = False,
    dtype: DTypeLike = float,
    seed: int = 0,
    device: str | None = None,
) -> Any:
    """Return ``U Σ Vᴴ`` with prescribed singular values from 1 down to ``1 / cond``, and random U and V.

    These are the test matrices of Haidar, Tomov, Dongarra and Higham. U and V are products of permutations
    and block-diagonal Haar matrices. They cost O(n²√n), and LU behaves as it does with Haar U and V.

    Parameters
    ----------
    kind : {"log-uniform", "clustered", "arithmetic", "geometric"}
        Respectively, the singular values have uniformly random logarithms, are all 1 except the last, are
        evenly spaced, or have evenly spaced logarithms.
    cond : float
        The condition number in the 2-norm. Rounding perturbs each singular value by a few machine epsilons
        of `dtype`, so a condition number near ``1 / eps`` is not attained.
    positive : bool
        Take V = U, so that the matrix is Hermitian positive definite.
    n, dtype, seed, device
        See `tcsolve.gallery`.

    Examples
    --------
    >>> import numpy as np
    >>> from tcsolve import gallery
    >>> np.linalg.svdvals(gallery.spectrum(3, "geometric", 100))
    array([1.  , 0.1 , 0.01])
    """
    require_one_of("kind", kind, get_args(_Kind))
    require_real("cond", cond, 1)
    job = Assembly(n, dtype, seed, device)
    u = Unitary(job)
    v = u if positive else Unitary(job)
    sigma = job.device.to_device(_singular_values(job, kind, float(cond)))

    def rows(i: Array) -> Array:
        identity = job.xp.zeros((len(i), n), complex if job.is_complex else float)
        identity[diagonal(i)] = 1
        return v.times_adjoint(u.times(identity) * sigma)

    return job.build(rows, hermitian=positive)


def _singular_values(job: Assembly, kind: _Kind, cond: float) -> Array:
    t = np.linspace(0, 1, job.n)
    match kind:
        case "arithmetic":
            return (1 - t) + t / cond
        case "clustered":
            t[:-1] = 0
        case "log-uniform":
            t[1:-1] = job.rng.random(t[1:-1].size)
    return np.power(cond, -t)


def gaussian_process(
    n: int,
    *,
    dimensions: int = 3,
    length: float = 0.2,
    nugget: float = 0.1,
    dtype: DTypeLike = float,
    seed: int = 0,
    device: str | None = None,
) -> Any:
    """Return the covariance matrix of noisy observations at random points of the unit cube.

    The entries are ``exp(-‖xᵢ - xⱼ‖² / (2 length²))``, with `nugget` added on the diagonal. The matrix is
    positive definite, and its condition number grows like ``n / nugget``.

    Parameters
    ----------
    dimensions : int
        The number of coordinates of each of the `n` points.
    length : float
        The kernel's length scale.
    nugget : float
        The variance of the noise, which bounds the eigenvalues from below.
    n, dtype, seed, device
        See `tcsolve.gallery`.
    """
    require_count("dimensions", dimensions)
    require_real("length", length, 1e-100)
    require_real("nugget", nugget, 0)
    job = Assembly(n, dtype, seed, device)
    points = job.device.to_device(job.rng.random((dimensions, n)) / length)

    def rows(i: Array) -> Array:
        a = job.xp.exp(-0.5 * squared_distances(points[:, i], points))
        a[diagonal(i)] = 1 + nugget
        return a

    return job.build(rows)


def helmholtz(
    n: int, *, wavenumber: float | None = None, dtype: DTypeLike = complex, device: str | None = None
) -> Any:
    """Return a boundary-element matrix for acoustic scattering by a sound-soft unit sphere.

    The matrix discretizes the combined-field operator ``I/2 + K - ikS``, where K and S are the double-layer
    and single-layer operators. It is collocated at the `n` points of a Fibonacci lattice, with equal weights.
    The matrix is complex symmetric, not Hermitian, and well conditioned.

    Parameters
    ----------
    wavenumber : float, optional
        The wavenumber k. The default gives eight points per wavelength.
    dtype : optional
        complex128 or complex64.
    n, device
        See `tcsolve.gallery`.
    """
    job = Assembly(n, dtype, 0, device)
    if not job.is_complex:
        raise ValueError(f"a Helmholtz matrix is complex, so dtype cannot be {job.dtype}")
    require_real("wavenumber", k := default_wavenumber(n) if wavenumber is None else wavenumber, 1e-6)
    f, columns = scattering(job.device.to_device(sphere(n)), k), job.xp.arange(n)
    return job.build(lambda i: f(i, columns))


def badly_scaled(
    n: int, *, decades: float = 12, dtype: DTypeLike = float, seed: int = 0, device: str | None = None
) -> Any:
    """Return a Gaussian matrix whose rows and columns are scaled by widely different factors.

    Its condition number is huge, but modest after equilibration.

    Parameters
    ----------
    decades : float
        The row scales span this many powers of ten, in random order, and so do the column scales.
    n, dtype, seed, device
        See `tcsolve.gallery`.
    """
    job = Assembly(n, dtype, seed, device)
    require_real("decades", decades, 0, int(math.log10(np.finfo(job.dtype).max)) - 2)
    normal = normal_rows(job)
    scales = np.logspace(-decades / 2, decades / 2, n)
    left, right = (job.device.to_device(job.rng.permutation(scales)) for _ in range(2))
    return job.build(lambda i: left[i][:, None] * normal(i) * right)


def singular(n: int, *, dtype: DTypeLike = float, seed: int = 0, device: str | None = None) -> Any:
    """Return a random matrix of integers whose rows each sum to zero.

    The matrix is exactly singular, but rounding errors usually make every pivot of LU nonzero.
    The arguments are described in `tcsolve.gallery`.
    """
    job = Assembly(n, dtype, seed, device)
    normal = normal_rows(job)

    def rows(i: Array) -> Array:
        a = job.xp.rint(16 * normal(i))
        a[diagonal(i)] -= a.sum(axis=1)
        return a

    return job.build(rows)


def pivot_growth(n: int, *, dtype: DTypeLike = float, device: str | None = None) -> Any:
    """Return Wilkinson's matrix, whose growth factor under partial pivoting is ``2**(n - 1)``.

    It has 1 on the diagonal and in the last column, and -1 below the diagonal. It is well conditioned, yet
    from about n = 60 an unrefined LU solve in FP64 has no correct digit.
    The arguments are described in `tcsolve.gallery`.
    """
    job = Assembly(n, dtype, 0, device)

    def rows(i: Array) -> Array:
        a = job.xp.where(job.xp.arange(n) < i[:, None], -1.0, 0.0)
        a[diagonal(i)] = a[:, -1] = 1
        return a

    return job.build(rows)
