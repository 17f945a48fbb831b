"""The header of a saved solver: everything but its arrays."""

import math
import sys
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from tcsolve.driver.account import ReuseCost
from tcsolve.driver.kept import KeptLadder
from tcsolve.driver.steps import Factorization
from tcsolve.driver.strategy import Strategy
from tcsolve.factors.cholesky import Cholesky
from tcsolve.factors.lu import LU, LUFactors, UnpivotedLU
from tcsolve.factors.method import Method, StoredFactors
from tcsolve.factors.qr import QR, LeastSquaresQR
from tcsolve.factors.rescaled import Anchored
from tcsolve.io.saved.fields import Fields
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.request import Request
from tcsolve.matrix.structure import Forecast, Problem, declared
from tcsolve.options import parse
from tcsolve.precision import FP64, PRECISIONS, Precision
from tcsolve.refinement.diagnostics import PROBE_MIN_COMPONENT

FORMAT, VERSION = "tcsolve-solver", 1
# Diagonal, triangular and banded matrices are factored again, which takes no longer than reading would.
_METHODS: dict[str, type[Method]] = {
    "lu": LU,
    "unpivoted-lu": UnpivotedLU,
    "cholesky": Cholesky,
    "qr": QR,
    "least-squares-qr": LeastSquaresQR,
}
_NAMES = {method: name for name, method in _METHODS.items()}
_DTYPES = {np.dtype(char).name: np.dtype(char) for char in "fdFD"}
_WIDE = 4096  # columns in a block


class SavedFactors(NamedTuple):
    method: type[Method]
    precision: Precision
    emulated: bool
    stale: bool
    panel: int  # the width of the panels
    of_adjoint: bool
    inverse_norm: float | None  # from the probe, if it has passed
    one_solve_suffices: bool


class Header(NamedTuple):
    shape: tuple[int, int]
    request: Request  # with the structure as it was declared, and no device
    works_on_gpu: bool
    answers_on_gpu: bool
    grid: tuple[int, int]
    block: int
    strategy: Strategy | None
    account: ReuseCost
    factors: SavedFactors | None


def describe(a: Matrix, request: Request, ladder: KeptLadder | None, answers_on_gpu: bool) -> dict[str, Any]:
    """Return the header as JSON data."""
    settings, part = request.settings, request.problem.structure.part
    forecast = request.problem.forecast or Forecast()
    header = {
        "format": FORMAT,
        "version": VERSION,
        "shape": [int(size) for size in a.shape],
        "dtype": a.dtype.name,
        "assume_a": request.problem.assume_a,
        "lower": bool(part.mirror and part.below is None),
        "check_finite": bool(request.check_finite),
        "options": {
            "precision": [precision.name for precision in settings.ladder] or "auto",
            "refine": settings.refine,
            "residual": settings.residual,
            "tol": settings.tol and float(settings.tol),
            "maxiter": int(settings.maxiter),
            "leaf": settings.leaf and int(settings.leaf),
            **({"truncate": True} if settings.truncate else {}),  # earlier readers refuse the key
        },
        "solves": forecast.declared,
        "expected": {"solves": forecast.likely, "columns": request.columns},
        "device": "cuda" if a.device.is_gpu else "cpu",
        "arrays": "cuda" if answers_on_gpu else "cpu",
        "grid": [a.rows.ranks, a.columns.ranks],
        "block": a.rows.block,
    }
    if ladder is None or ladder.strategy.method not in _NAMES:
        return header | {"ladder": None, "account": asdict(ReuseCost()), "factors": None}
    precisions, methods, narrowing = ladder.strategy
    return header | {
        "ladder": {
            "precisions": [precision.name for precision in precisions],
            "methods": [_NAMES[method] for method in methods],
            "narrowing": narrowing,
        },
        "account": asdict(ladder.account),
        "factors": ladder.factorization and _describe_factors(ladder.factorization),
    }


def _describe_factors(factorization: Factorization) -> dict[str, Any] | None:
    method, diagnostics = factorization.method, factorization.diagnostics
    factors = Anchored.of(factorization.factors, factorization.system.a).factors
    if not isinstance(factors, StoredFactors):  # those in 16 bits are made again faster than A is read
        return None
    norm = diagnostics.inverse_norm
    return {
        "method": _NAMES[type(method)],
        "precision": method.precision.name,
        "emulated": method.is_emulated,
        "stale": factorization.is_stale,
        "panel": int(factors.work.columns.block),
        "of_adjoint": isinstance(factors, LUFactors) and bool(factors.of_adjoint),
        "inverse_norm": float(norm) if norm is not None and math.isfinite(norm) else None,
        "one_solve_suffices": bool(diagnostics.one_solve_suffices),
    }


def require_known(data: Any, name: str) -> None:
    if not (isinstance(data, dict) and data.get("format") == FORMAT):
        raise ValueError(f"{name} is not a saved solver: its header names another format")
    if data.get("version") != VERSION:
        raise ValueError(
            f"{name} has format version {data.get('version')}, and this tcsolve reads {VERSION}: upgrade it"
        )


def interpret(data: dict[str, Any]) -> Header:
    """Undo `describe`. A value that it could not have written is a ValueError."""
    fields = Fields(data)
    shape, request = fields.pair("shape", 0), _interpret_problem(fields)
    strategy = factors = None
    if fields["ladder"] is not None:
        strategy = _interpret_ladder(fields.section("ladder"), request)
    if fields["factors"] is not None:
        if strategy is None:
            raise ValueError("it has factors and no ladder")
        factors = _interpret_factors(fields.section("factors"), request, strategy, shape)
    works_on_gpu, answers_on_gpu = (
        fields.name(key, ("cpu", "cuda")) == "cuda" for key in ("device", "arrays")
    )
    layout = fields.pair("grid", 1), _width(fields, "block", shape)
    spent = fields.section("account")
    counts = {key: spent.count(key, 0) for key in ("solves", "columns", "earlier_matrices")}
    seconds: dict[str, Any] = {
        key: spent.number(key) for key in ("refining", "applying_once", "earlier_seconds")
    }
    account = ReuseCost(**counts, **seconds)
    return Header(shape, request, works_on_gpu, answers_on_gpu, *layout, strategy, account, factors)


def _interpret_problem(fields: Fields) -> Request:
    m, n = fields.pair("shape", 0)
    options, expected = fields.section("options"), fields.section("expected")
    settings = parse(
        {key: options[key] for key in ("precision", "refine", "residual", "tol")}
        | {"maxiter": options.count("maxiter"), "leaf": options["leaf"] and _width(options, "leaf", (m, n))}
        | {"truncate": fields["options"].get("truncate", False)}
    )
    structure = declared(fields["assume_a"], fields.flag("lower"))
    fields.require(
        "assume_a", m == n or fields["assume_a"] in (None, "general", "gen"), "general for this shape"
    )
    solves = None if fields["solves"] is None else fields.count("solves")
    problem = Problem(structure, fields["assume_a"], m != n, Forecast(solves, expected.count("solves")))
    dtype = _DTYPES[fields.name("dtype", _DTYPES)]
    return Request(problem, settings, dtype, fields.flag("check_finite"), expected.count("columns"))


def _width(fields: Fields, key: str, shape: tuple[int, int]) -> int:
    """All widths beyond the matrix's own do the same, but room would be reserved for them."""
    return min(fields.count(key), max(*shape, _WIDE))


def _methods_for(request: Request) -> tuple[list[str], list[str]]:
    """Return the methods that may be tried, and those of them that rest on no guess."""
    problem = request.problem
    only = ["least-squares-qr"] if problem.is_least_squares else ["cholesky"] if problem.is_positive else None
    return only or ["cholesky", "unpivoted-lu", "lu", "qr"], only or ["lu", "qr"]


def _interpret_ladder(fields: Fields, request: Request) -> Strategy:
    last = (request.settings.ladder or (FP64,))[-1]
    precisions = parse({"precision": fields.names("precisions", PRECISIONS, [last.name])}).ladder
    methods = tuple(_METHODS[name] for name in fields.names("methods", *_methods_for(request)))
    narrowing: Any = fields.name("narrowing", ["closed", "open", "taken"] if precisions[1:] else ["closed"])
    return Strategy(precisions, methods, narrowing)


def _interpret_factors(
    fields: Fields, request: Request, strategy: Strategy, shape: tuple[int, int]
) -> SavedFactors:
    stale = fields.flag("stale")  # or else they are of the first method and precision of the ladder
    method = _METHODS[fields.name("method", _methods_for(request)[0] if stale else [_NAMES[strategy.method]])]
    precision = PRECISIONS[fields.name("precision", PRECISIONS if stale else [strategy.precision.name])]
    inverse_norm = None
    if fields["inverse_norm"] is not None:  # no entry of the scaled matrix is much above 1
        least = PROBE_MIN_COMPONENT / (2 * sum(shape) + 1)
        inverse_norm = fields.number("inverse_norm", least, sys.float_info.max)
    return SavedFactors(
        method,
        precision,
        fields.flag("emulated"),
        stale,
        _width(fields, "panel", shape),
        fields.flag("of_adjoint"),
        inverse_norm,
        fields.flag("one_solve_suffices"),
    )
