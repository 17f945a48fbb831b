"""The sweep over matrices, precisions and refinement methods."""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from tcsolve.device import named
from tcsolve.options import parse
from tcsolve.progress import observing
from tcsolve.studies.experiment import RUNG_SEPARATOR, Experiment
from tcsolve.studies.extras import load_extra

UNNAMED = "a"  # the name of a matrix that is passed alone


def study(
    matrices: Any,
    precisions: str | Iterable[str | Sequence[str]] = ("bf16", "fp16", "fp16x3", "fp32"),
    refinements: str | Iterable[str] = "gmres",
    *,
    b: Any = None,
    assume_a: str | None = None,
    progress: bool = True,
    **options: Any,
) -> Any:
    """Solve with every matrix, precision and refinement method, and return a table of the results.

    Square matrices are passed to `solve`, and rectangular ones to `lstsq`. A run that fails or warns does
    not stop the study; its row records the message. For comparison, each system is also solved by SciPy, and
    with extended-precision residuals for a reference solution. This function needs the extra ``plots``.

    Parameters
    ----------
    matrices : array_like or mapping
        One (M, N) matrix, or a mapping from names to matrices. A matrix may be given as a function without
        arguments that returns it, so that only one matrix is in memory at a time.
    precisions : str or iterable
        Values of `solve`'s `precision`, each tried alone: a format, ``"auto"``, or a ladder. So
        ``["fp16", ("fp16", "fp32")]`` is two runs. The CPU emulates the Tensor Core formats. A format
        that exists only in emulation, such as ``"fp8"``, always runs on the CPU, as does any ladder with it.
    refinements : str or iterable of str
        Values of `solve`'s `refine`.
    b : (M,) or (M, K) array_like, or mapping, optional
        The right-hand side for every matrix, or a mapping from the name of each matrix to its own. Like a
        matrix, it may be a function that returns it. None stands for a Gaussian one, from a fixed seed.
    assume_a : str, optional
        As in `solve`. The whole matrix must have that structure, since errors are measured against it.
        By default, a named format factors a diagonal, triangular or banded matrix as a general matrix.
    progress : bool
        Show a progress bar.
    **options
        `solve`'s `residual`, `device`, `tol`, `maxiter`, `leaf` and `truncate`.

    Returns
    -------
    pandas.DataFrame
        One row for each run, with these columns:

        - ``matrix``, ``n``, ``cond``: the name, the number of unknowns, and σmax / σmin. If M and N both
          exceed 2000, ``cond`` is an estimate from FP64 factors, usually less than 1% too low.
        - ``precision``, ``refine``: the requested values. A ladder is written as ``"fp16>fp32"``.
        - ``converged``, ``status``, ``iterations``: as in the `Report`. A run without a report has no
          iterations, and the status ``"singular"``, ``"not-positive-definite"``, ``"unavailable"`` (the
          GPU lacks the format), ``"out-of-memory"`` or ``"error"``.
        - ``backward_error``: ``max |b - a x| / (|a| |x| + |b|)``, recomputed in FP64. Unlike the report, the
          study makes no allowance for rows whose denominator is negligible. For a rectangular matrix the
          error is normwise: an estimate of the smallest relative perturbation of `a` and `b` that makes x the
          least-squares or minimum-norm solution.
        - ``forward_error``: the largest ``max|x - reference| / max|reference|`` over the columns. It is NaN
          if the matrix is so nearly singular or rank deficient that there is no reference solution.
        - ``scipy_backward_error``, ``scipy_forward_error``: the same for SciPy's `solve` or `lstsq`.
        - ``emulated``, ``last_precision``, ``method``, ``device``: of the attempt that gave x.
        - ``message``: the text of any error and warnings, and a remark if the format did not affect x.
        - ``history``: the backward error after each iteration, as in the `Report`.
        - ``seconds``: the wall time of scaling, factoring and refining, over all attempts; without a report,
          the time until the error. It is a single measurement. For an emulated format it times the emulation.
        - ``estimated``: the iterations, counted from 1, at which ``history`` holds GMRES's estimate.

    Raises
    ------
    ValueError, TypeError
        For invalid shapes, values or options.
    DeviceUnavailableError
        If `device` is not available.

    Examples
    --------
    >>> import tcsolve
    >>> a = tcsolve.gallery.spectrum(100, "geometric", 1e6)
    >>> tcsolve.study(a, ["bf16", "fp32"], "classical", progress=False).converged.tolist()
    [False, True]
    """
    pandas = load_extra("pandas")
    runs = _checked_runs(precisions, refinements, options)
    by_name: Mapping[Hashable, Any] = matrices if isinstance(matrices, Mapping) else {UNNAMED: matrices}
    if not by_name:
        raise ValueError("matrices is empty; name at least one matrix")
    if isinstance(matrices, list | tuple) and any(getattr(m, "ndim", 0) > 1 for m in matrices):
        raise ValueError("several matrices need names: pass a mapping, such as dict(enumerate(matrices))")
    sides: Mapping[Hashable, Any] = b if isinstance(b, Mapping) else dict.fromkeys(by_name, b)
    if missing := [name for name in by_name if name not in sides]:
        raise ValueError(f"b has no entry for matrix {missing[0]!r}; give it one, or None for a Gaussian one")
    rows = []
    with observing(progress) as observer:
        observer.begin("study", len(by_name) * len(runs))
        for name, a in by_name.items():
            experiment = Experiment(f"matrix {name!r}", _build(a), _build(sides[name]), assume_a, options)
            for precision, refine in runs:
                rows.append({"matrix": name, **experiment.measure(precision, refine)})
                observer.advance(note=f"{name}, {precision}, {refine}")
            del experiment  # frees its matrix before the next one is built
    return pandas.DataFrame(rows).astype({"iterations": "Int64"})


def _build(value: Any) -> Any:
    return value() if callable(value) else value


def _checked_runs(
    precisions: object, refinements: object, options: Mapping[str, Any]
) -> list[tuple[str, str]]:
    """Return the (precision, refine) pairs to run. Invalid options raise here, before any work is done."""
    for option, argument in ("precision", "precisions"), ("refine", "refinements"):
        if option in options:
            raise TypeError(f"study takes {argument}, one or several, in place of {option}")
    methods = _listed("refinements", refinements)
    for refine in methods:
        parse({**options, "refine": refine})
    names = [_name_of(precision) for precision in _listed("precisions", precisions)]
    if options.get("device"):
        named(options["device"])
    return list(dict.fromkeys(itertools.product(names, methods)))


def _listed(argument: str, value: object) -> list[Any]:
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not items or not all(isinstance(item, str | tuple | list) for item in items):
        raise ValueError(f"{argument} must be a name or a sequence of one or more names, not {value!r}")
    return items


def _name_of(precision: str | Sequence[str]) -> str:
    """Validate a format or a ladder, and return its name in the table, which `study` also accepts."""
    if isinstance(precision, str) and RUNG_SEPARATOR in precision:
        precision = precision.split(RUNG_SEPARATOR)
    ladder = parse({"precision": precision}).ladder
    return RUNG_SEPARATOR.join(rung.name for rung in ladder) or "auto"
