"""A factorization that is kept for more right-hand sides, and for nearby matrices."""

import io
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, Self, get_args

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device import CPU, device_of, load_cupy
from tcsolve.direct.single import SmallFactors
from tcsolve.driver.agreement import agree_on_problem
from tcsolve.driver.determinant import find_determinant
from tcsolve.driver.dispatch import Answer, answer, answer_if_small, resolve, unwrap_operand, unwrap_to_keep
from tcsolve.driver.groups import answer_in_groups
from tcsolve.driver.kept import KeptLadder
from tcsolve.driver.placement import Handover, Keep
from tcsolve.driver.routes import detect_structure, keeps_small_factors, solve_kept
from tcsolve.driver.steps import Factorization
from tcsolve.errors import SingularMatrixError, not_finite, warn_caller
from tcsolve.factors.determinant import Determinant
from tcsolve.gradients import Inverse, find_framework
from tcsolve.io.saved.archive import Reader
from tcsolve.io.saved.factors import resume
from tcsolve.io.saved.whole import LayOut, read_matrix, replacing_on_root, write_solver
from tcsolve.matrix.comm import SOLO, require_agreement
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.distributed import identify
from tcsolve.matrix.formula import like_b, never_stored
from tcsolve.matrix.inputs.interop import Restore, restore_like, sample_of
from tcsolve.matrix.inputs.rhs import RhsLayout, Trans, from_vectors, stack_guess, to_vectors
from tcsolve.matrix.inputs.validation import result_dtype
from tcsolve.matrix.request import Request
from tcsolve.options import Refine, Settings, override, require_atol, require_one_of
from tcsolve.progress import observing
from tcsolve.report import Report

_TRANS = get_args(Trans)
_CLOSED = "this solver is closed; call factorize again"
_EMPTIED = "this solver has no matrix, since its last update failed; call update again"


class LogDeterminant(NamedTuple):
    sign: Any
    logabsdet: Any


class Solver:
    """A matrix with its factors, as `factorize` and `load` return it.

    If the factors prove too coarse for a right-hand side, the solver climbs its ladder and keeps the
    factors that worked. Under ``precision="auto"`` it also moves to FP64 factors once those would have
    been cheaper. When the factors change, so can the last bits of x.

    Threads may share it: their calls take turns. Leaving a ``with`` block closes it. It can be pickled,
    unless it is distributed.

    Attributes
    ----------
    shape : tuple of int
        The shape of the matrix.
    dtype : numpy.dtype
        The type of its entries.
    """

    def __init__(
        self,
        a: Matrix,
        request: Request,
        restore: Restore,
        keep: Keep,
        may_borrow: bool = False,
        handover: Handover | None = None,
    ) -> None:
        """With `may_borrow`, the matrices of updates are not copied."""
        self.shape, self._comm, self._may_borrow = a.shape, a.comm, may_borrow
        self._updates = 0
        self._lock = threading.RLock()  # whatever `_take` sets is read and written under it
        self._name = f"the one from call {a.comm.calls} on the communicator"
        self._take(a, request, restore, keep, handover)

    def _take(
        self, a: Matrix, declared: Request, restore: Restore, keep: Keep, handover: Handover | None
    ) -> None:
        """`declared` has the structure that the caller named, which holds for later matrices too."""
        is_kept = declared.problem.is_kept
        request = declared._replace(dtype=a.dtype) if is_kept and declared.dtype != a.dtype else declared
        self._declared = request
        if a.comm.size > 1:
            request = agree_on_problem(a, request)
        elif is_kept and not a.formula:
            request = detect_structure(a.local, request)
        self._small: SmallFactors | None = None
        self._ladder: KeptLadder | None = None
        with np.errstate(all="ignore"):
            if keeps_small_factors(a, request):
                if keep == "copy":
                    a, keep = Matrix(a.local.copy("K"), a.rows, a.columns, CPU), "own"
                factors = SmallFactors(a.local, request)
                self._small = factors if factors.is_reliable else None
            if min(a.shape) and not self._small:
                self._ladder = KeptLadder(a, request, keep, handover)
        self._matrix = None if self._ladder else a  # a small or an empty one; a ladder holds any other
        self._own_bytes = 0 if self._ladder or keep == "borrow" else a.local.nbytes
        self.dtype, self._home, self._restore, self._request = a.dtype, a.device, restore, request
        self._unrefined: Request | None = None
        self._refusal: str | None = None

    def _get_ladder(self) -> KeptLadder | None:
        """Return the ladder, which a small matrix gets only now. An empty matrix has none."""
        if self._small and self._matrix and not self._ladder:
            self._ladder = KeptLadder(self._matrix, self._request, "borrow")
        return self._ladder

    def _get_unrefined(self) -> Request:
        if self._unrefined is None:
            self._unrefined = self._request._replace(settings=replace(self._request.settings, refine="none"))
        return self._unrefined

    def _get_matrix(self) -> Matrix | None:
        return self._ladder.matrix if self._ladder else self._matrix

    def _release(self, refusal: str) -> None:
        self._ladder = self._small = self._matrix = None
        self._own_bytes, self._refusal = 0, refusal

    @property
    def _factorization(self) -> Factorization | None:
        return self._ladder.factorization if self._ladder else None

    @contextmanager
    def _turn(self, call: str, **arguments: Any) -> Iterator[None]:
        """The caller enters the guard first, so that no interrupt can part this from the other ranks."""
        with self._lock, np.errstate(all="ignore"):
            if self._refusal is _CLOSED or (self._refusal and call != "update"):
                raise ValueError(self._refusal)
            if self._comm.size > 1:
                factors = str(self._factorization or "none")  # an error can leave one rank with others
                require_agreement(self._comm, call=call, solver=self._name, factors=factors, **arguments)
            try:
                yield
            finally:
                # The next thread may work on another stream. A grid has one thread, and may have lost a peer.
                if self._ladder and self._comm.size == 1:
                    self._ladder.matrix.device.wait_for_stream()

    def _factor(self) -> None:
        if self._small:
            return
        with self._comm.guard(), self._turn("factorize"):
            if self._ladder:
                with observing(self._request.settings.progress) as observer:
                    self._ladder.factor_ahead(observer)

    # ---- Solving

    def solve(
        self,
        b: Any,
        trans: Trans = "N",
        *,
        tol: float | None = None,
        refine: Refine | None = None,
        maxiter: int | None = None,
        x0: Any = None,
    ) -> Any:
        """Solve for more right-hand sides, with every guarantee of `tcsolve.solve` or `tcsolve.lstsq`.

        PyTorch and JAX can differentiate it in `b`, until the solver is updated or closed.

        Parameters
        ----------
        b : array_like or DistributedMatrix
            A vector, a matrix of columns, or a stack of such matrices. If it is distributed, as it may be
            when the solver is, so are x and `x0`.
        trans : {"N", "T", "C"}
            Solve with the matrix, its transpose or its conjugate transpose.
        tol, refine, maxiter : optional
            The options of `tcsolve.solve`, for this call alone. If they make the solver climb, it keeps
            the new factors.
        x0 : array_like, optional
            A guess in the shape of x, which saves iterations. It is ignored in a column whose residual
            would exceed b, where the matrix has its own FP64 factors, and if `b` is differentiated.

        Returns
        -------
        array
            x, of the same kind and on the same device as the matrix was; or as `b`, if that alone is
            PyTorch's or JAX's, or if the matrix is a formula.
        """
        if x0 is tol is maxiter is None and (x := self._solve_usual(b, trans, refine)) is not None:
            return x
        return self._solve_any(b, trans, x0, tol=tol, refine=refine, maxiter=maxiter)

    def solve_with_report(
        self,
        b: Any,
        trans: Trans = "N",
        *,
        tol: float | None = None,
        refine: Refine | None = None,
        maxiter: int | None = None,
        x0: Any = None,
    ) -> tuple[Any, Report]:
        """Return the x of `solve`, and a `Report` on it."""
        return self._solve(b, trans, True, x0, tol=tol, refine=refine, maxiter=maxiter)[:2]

    def _solve_usual(self, b: Any, trans: Trans, refine: Refine | None = None) -> Any:
        """Return x if small factors give it, and b needs no conversion, as in an inner loop; or else None."""
        with self._lock:
            is_usual = type(b) is np.ndarray and b.dtype == self.dtype and b.ndim in (1, 2) and b.size
            if not (self._small and is_usual and len(b) == self.shape[0] and trans in _TRANS):
                return None
            if refine not in (None, "none"):
                return None
            request = self._get_unrefined() if refine else self._request
            if trans != "N":
                request = request._replace(trans=trans)
            with np.errstate(all="ignore"):
                solution = solve_kept(self._small, b.reshape(len(b), -1), request)
            if solution is None:
                return None
            return self._restore(solution.x.T.astype(b.dtype, order="C", copy=False).reshape(b.shape))

    def _solve_any(self, b: Any, trans: Trans, x0: Any = None, **options: Any) -> Any:
        """Return x, for a b that may be differentiated."""
        if not (self._comm is SOLO and (framework := find_framework(None, b))):
            return self._solve(b, trans, False, x0, **options).x
        require_one_of("trans", trans, _TRANS)
        with self._lock:
            solve = partial(self._solve_arrays, updates=self._updates, **options)
            inverse = Inverse(solve, self.shape, self.dtype, self._restore)
        return framework.apply(inverse, b, trans)

    def _solve_arrays(self, b: Array, trans: Trans, updates: int | None = None, **options: Any) -> Array:
        """Return x on the device of b. With `updates`, the matrix has to be the one that it was then."""
        with self._comm.guard(), self._lock:
            if updates not in (None, self._updates):
                raise ValueError(
                    "the solver was updated after this solve was differentiated or compiled, so its matrix "
                    "has gone: take the derivatives before the update, or factorize each matrix"
                )
            x: Array = self._solve(b, trans, False, restore=like_b, **options).x
            return x

    def _solve(self, *arguments: Any, **options: Any) -> Answer:
        found = self._answer(*arguments, **options)
        warn_caller(found.warning)
        return found

    def _answer(
        self,
        b: Any,
        trans: Trans,
        report: bool,
        x0: Any = None,
        check_finite: bool | None = None,
        estimates: bool = True,
        restore: Restore | None = None,
        **options: Any,
    ) -> Answer:
        with self._comm.guard(), ExitStack() as held:
            require_one_of("trans", trans, _TRANS)
            # An operand may be lazy, and still be waiting for this very solver in another thread.
            given, b = b, unwrap_operand(b, "b", self._comm)
            x0 = None if x0 is None else unwrap_operand(x0, "x0", self._comm)
            held.enter_context(self._lock)
            restore = resolve(restore or self._restore, given, self._comm is not SOLO)
            settings = override(self._request.settings, options)
            check_finite = self._request.check_finite if check_finite is None else check_finite
            shape = self.shape if trans == "N" else self.shape[::-1]
            layout = RhsLayout(shape, b.shape, scalar_divides=not self._request.problem.is_kept)
            dtype = result_dtype(self.dtype, b.dtype)
            if x0 is not None:
                if isinstance(x0, Matrix) != isinstance(b, Matrix):
                    raise ValueError("x0 and b must both be distributed, or both be whole")
                if not isinstance(x0, Matrix):
                    x0 = stack_guess(x0, layout, dtype, check_finite)
            operands = {"b": identify(b), "x0": identify(x0)}
            with self._turn(
                "solve", **operands, trans=trans, report=report, check_finite=check_finite, **options
            ):
                request = self._request._replace(settings=settings, check_finite=check_finite, dtype=dtype)
                request = request._replace(trans=trans, wants_report=report, wants_estimates=estimates)
                found = None
                if self._small and not isinstance(b, Matrix):
                    found = answer_if_small(self._small, b, layout, request, restore)
                if found is None:
                    a = self._get_ladder() or self._home.xp.empty(self.shape)
                    if isinstance(b, Matrix):
                        found = answer_in_groups(a, b, x0, shape, request)
                    else:
                        found = answer(a, b, layout, request._replace(x0=x0), restore)
        return found

    def _reset_options(self, *names: str) -> None:
        """Give these options their defaults."""
        with self._lock:
            settings = replace(self._request.settings, **{name: getattr(Settings(), name) for name in names})
            self._declared, self._request = (
                each._replace(settings=settings) for each in (self._declared, self._request)
            )
            self._unrefined = None

    def asoperator(self) -> Any:
        """Return the inverse as a ``LinearOperator``, every product with which is checked like any solve.

        It is CuPy's kind of operator if the matrix was on a GPU, and SciPy's otherwise. Pass it as ``OPinv``
        to ``eigsh``, or form a Schur complement with it. For a rectangular matrix it is the pseudoinverse.
        It follows the solver through its updates.
        """
        return self._make_operator(self._solve_arrays)

    def aspreconditioner(self) -> Any:
        """Return one unrefined solve with the factors, as the same kind of operator as `asoperator` does.

        Pass it as ``M`` to an iterative solver for a nearby matrix. It is only as accurate as the factors.
        Where the inverse itself is meant, as for eigenvalues or a Schur complement, use `asoperator`.
        """
        return self._make_operator(self._apply)

    def _make_operator(self, solve: Callable[..., Array]) -> Any:
        import scipy.sparse.linalg  # slow, and seldom needed

        with self._lock:
            is_on_gpu, dtype = self._home.is_gpu, self.dtype
        linalg = load_cupy("cupyx.scipy.sparse.linalg") if is_on_gpu else scipy.sparse.linalg
        forward, adjoint = partial(solve, trans="N"), partial(solve, trans="C")
        return linalg.LinearOperator(self.shape[::-1], forward, adjoint, forward, dtype, adjoint)

    def _apply(self, b: Array, trans: Trans) -> Array:
        with self._comm.guard(), self._turn("a preconditioner", vector=b, trans=trans):
            columns, dtype = b.reshape(len(b), -1), result_dtype(self.dtype, b.dtype)
            if self._small:
                request = self._get_unrefined()._replace(dtype=dtype, trans=trans)
                if solution := solve_kept(self._small, columns, request):
                    return solution.x.T.astype(dtype, copy=False).reshape(b.shape)
            if (ladder := self._get_ladder()) and not ladder.factorization:
                with observing(self._request.settings.progress) as observer:
                    ladder.factor_ahead(observer)
            if self._factorization is None:
                raise np.linalg.LinAlgError(
                    "the matrix is empty, not finite or rank deficient: it has no factors"
                )
            system = self._factorization.system_for(trans)
            with system.device.active():
                rhs = system.scale_in(system.device.to_device(to_vectors(columns, trans, self.dtype)))
                vectors = system.scale_out(system.precondition(rhs.b), rhs.shifts)
                x = from_vectors(vectors, columns.shape[1], trans).T
                x = system.device.to_dtype(x, dtype)
                return device_of(b).to_device(x.reshape(-1, *b.shape[1:]))

    def rcond(self) -> float:
        """Return the estimate of the reciprocal condition number that a `Report` gives, without a warning.

        It costs about ten solves with the factors, and may make the solver climb. It is 0 for a matrix that
        a solve would refuse as singular. If `precision` ends too low for the matrix, it raises
        `ConvergenceError` as a solve does, or gives NaN under ``refine="none"``.
        """
        b = np.random.default_rng(0).standard_normal(self.shape[0], np.float32)
        try:
            return float(self._answer(b, "N", True, restore=like_b).reports.rcond)
        except SingularMatrixError:
            return 0.0

    def slogdet(self, atol: float | None = None) -> LogDeterminant:
        """Return the sign and the natural logarithm of the determinant, as `numpy.linalg.slogdet` does.

        Parameters
        ----------
        atol : float, optional
            Factors below FP64 serve if an estimate of the logarithm's error is at most this; for a complex
            matrix, that bounds the error of the sign too. By default the solver climbs to FP64.

        Returns
        -------
        sign : numpy.float64 or numpy.complex128
            Of modulus 1, or 0 for a singular matrix.
        logabsdet : numpy.float64
            The logarithm of the determinant's modulus.

        Raises
        ------
        ConvergenceError
            If `precision` ends below FP64, and `atol` is missing or too small for it.

        Warns
        -----
        scipy.linalg.LinAlgWarning
            If the matrix is singular to working precision, so that not even the sign is certain; but not
            for a triangular one, whose determinant is the product of its diagonal.
        """
        with self._comm.guard(), self._turn("slogdet", atol=atol):
            require_atol(atol)
            if self.shape[0] != self.shape[1]:
                raise ValueError(
                    f"only a square matrix has a determinant, and this one has shape {self.shape}"
                )
            found, warning = self._small and self._small.find_determinant(), None
            if not found and (ladder := self._get_ladder()):
                with observing(self._request.settings.progress) as observer:
                    found, warning = find_determinant(ladder, atol, observer)
            result = LogDeterminant(*(found or Determinant(1, 0.0, 0)).split(self.dtype))
        warn_caller(warning)
        return result

    # ---- Another matrix

    def update(self, a: Any) -> None:
        """Swap in a new matrix, and keep the old factors as its preconditioner while that is cheaper.

        Every guarantee of `solve` holds for the new matrix, and the arguments of `factorize` apply to it.
        If it is too far from the one that was factored, it is factored here or in the next solve.

        Parameters
        ----------
        a : array_like or DistributedMatrix
            A matrix of the same shape, on the same ranks. If its shape, type or entries are refused, the
            solver keeps the old one, unless that was changed in place. After any other error, solves raise
            until the next update.
        """
        with self._comm.guard(), ExitStack() as held:
            keep: Keep = "borrow" if self._may_borrow else "copy"
            with self._lock:
                settings = self._declared.settings
            matrix, restore, keep = unwrap_to_keep(a, keep, settings)
            held.enter_context(self._turn("update"))
            stored_maxima = self._check_successor(matrix)
            declared, earlier, handover = self._declared, None, Handover(stored_maxima)
            if self._ladder:
                declared, earlier = self._ladder.expect_of_next(declared), self._ladder.factors_for_reuse()
            if earlier:
                handover = Handover(stored_maxima, earlier.method.device, earlier.factors.factors.nbytes)
            self._updates += 1
            self._release(_EMPTIED)  # the old matrix makes room for the new
            self._take(matrix, declared, restore, keep, handover)
            if self._ladder and earlier:
                self._ladder.inherit(earlier)
            del earlier
            self._factor()

    def _check_successor(self, a: Matrix) -> Array | None:
        """Raise while the old matrix is still there. Return the row maxima, if `a` had to be scanned."""
        if not self._comm.has_same_ranks(a.comm):
            wanted = (
                "a DistributedMatrix on the same communicator" if self._comm.size > 1 else "on one process"
            )
            raise ValueError(f"the new matrix must be {wanted}, as the solver's is")
        if a.shape != self.shape:
            raise ValueError(
                f"the new matrix must have shape {self.shape}, not {a.shape}; call factorize for it"
            )
        require_agreement(self._comm, matrix=a.name)
        if not (self._declared.check_finite and min(a.shape)):
            return None
        with a.device.active():
            stored_maxima = (a.completed(self._declared.problem.structure.part) if a.formula else a).scan()
        if not all(self._comm.allgather(bool(np.isfinite(stored_maxima).all()))):
            if any(self._comm.allgather((old := self._get_matrix()) and old.overlaps(a))):
                self._release(_EMPTIED)  # a borrowed matrix was changed in place
            raise not_finite("a")
        return stored_maxima

    # ---- Saving

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the matrix, its factors and the options to a file, from which `tcsolve.load` goes on.

        The file appears whole or not at all, under exactly this name. Under MPI every rank calls this, and
        rank 0 writes.

        Raises
        ------
        OSError
            If it cannot be written. An earlier file of that name is then unchanged.
        TypeError
            If the matrix is a formula.
        """
        with self._comm.guard(), self._turn("save", path=os.fspath(path)):  # noqa: SIM117
            with replacing_on_root(Path(path), self._comm) as stream:
                self._write(stream)

    def _write(self, stream: IO[bytes] | None) -> None:
        """Small factors are not written: they are made again on loading, with the same bits."""
        a = self._get_matrix()
        assert a is not None
        if a.formula:
            raise never_stored("its solver cannot be saved: every solve needs f, which a file cannot hold")
        write_solver(stream, a, self._declared, None if self._small else self._ladder, self._home.is_gpu)

    def __getstate__(self) -> tuple[bytes, Any]:
        """A pickle holds the file that `save` writes, and a sample of any other library's arrays."""
        if self._comm.size > 1:
            raise TypeError("a distributed solver cannot be pickled; call its save on every rank")
        with self._turn("save"), io.BytesIO() as stream:
            self._write(stream)
            return stream.getvalue(), sample_of(self._restore)

    def __setstate__(self, state: tuple[bytes, Any]) -> None:
        data, sample = state
        self._read(Reader(io.BytesIO(data), "the pickled solver", SOLO), None, None)
        if sample is not None:
            self._restore = restore_like(sample)

    def _read(self, reader: Reader, device: str | None, lay_out: LayOut | None) -> None:
        """Start from a saved solver, in place of `__init__`."""
        a, header = read_matrix(reader, device, lay_out)
        Solver.__init__(self, a, header.request, CPU.to_device, "own", handover=Handover())
        with np.errstate(all="ignore"):
            if header.strategy and (ladder := self._get_ladder()):
                self._small = None
                resume(ladder, reader, header)
        if header.answers_on_gpu and self._ladder and self._ladder.matrix.device.is_gpu:
            self._home = self._ladder.home = self._ladder.matrix.device
            self._restore = self._home.to_device

    # ---- Memory

    @property
    def nbytes(self) -> int:
        """The memory that this process holds for the factors and for the solver's own copy of the matrix."""
        with self._lock:
            return self._own_bytes + sum(each.nbytes for each in (self._small, self._ladder) if each)

    def close(self) -> None:
        """Release the memory. On a GPU it returns to CuPy's pool."""
        with self._lock:
            self._release(_CLOSED)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        with self._lock:
            state = "closed" if self._refusal is _CLOSED else "no factors"
            if self._small:
                state = f"{self._small} on {CPU.name}"
            elif factorization := self._factorization:
                state = f"{factorization} on {factorization.method.device.name}"
            m, n = self.shape
            return f"<Solver {m} × {n} {self.dtype}: {state}, {self.nbytes / 2**20:.3g} MiB>"
