"""The keyword options that every entry point takes."""

import difflib
import numbers
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypedDict, get_args

import numpy as np

from tcsolve.precision import PRECISIONS, Precision, PrecisionName

Refine = Literal["auto", "gmres", "gmres-ir", "classical", "none"]
Residual = Literal["fp64", "extended"]
_REFINE, _RESIDUAL = get_args(Refine), get_args(Residual)


class Options(TypedDict, total=False):
    """The options as a caller writes them. The docstring of `tcsolve.solve` describes each."""

    precision: Literal["auto"] | PrecisionName | Sequence[PrecisionName]
    refine: Refine
    residual: Residual
    device: str | None
    tol: float | None
    maxiter: int
    leaf: int | None
    truncate: bool
    progress: bool


@dataclass(frozen=True)
class Settings:
    """The validated options. An empty `ladder` leaves the choice of precisions to the cost model."""

    ladder: tuple[Precision, ...] = ()
    refine: Refine = "auto"
    residual: Residual = "fp64"
    device: str | None = None
    tol: float | None = None
    maxiter: int = 100
    leaf: int | None = None
    truncate: bool = False
    progress: bool = False

    @property
    def refines_by_default(self) -> bool:
        return self.refine == "auto" and self.residual == "fp64" and self.tol is None

    @property
    def may_be_brief(self) -> bool:
        """Whether a reused solve may take the short route."""
        return self.refine in ("auto", "none") and self.residual == "fp64"

    @property
    def plain(self) -> bool:
        """Whether the caller chose neither the precision nor the refinement, so that any route may run."""
        return not self.ladder and self.refines_by_default

    def collective(self) -> dict[str, object]:
        """Return the options on which all ranks must agree. The GPU's index and `progress` may differ."""
        names = "refine", "residual", "tol", "maxiter", "leaf", "truncate"
        shared = {name: getattr(self, name) for name in names}
        device = self.device and self.device.partition(":")[0]
        return shared | {"precision": [p.name for p in self.ladder], "device": device}


_DEFAULTS = Settings()


def parse(options: Mapping[str, Any]) -> Settings:
    """Validate `options`. An unknown name raises TypeError, and a bad value raises ValueError."""
    if not options:
        return _DEFAULTS
    known = list(Options.__annotations__)
    for name in options:
        if name not in known:
            hint = "".join(
                f" (did you mean {near!r}?)" for near in difflib.get_close_matches(name, known, 1, 0.8)
            )
            raise TypeError(f"unknown option {name!r}{hint}; the options are {', '.join(known)}")
    values = dict(options)
    return _validated(Settings(_parse_ladder(values.pop("precision", "auto")), **values))


def override(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """Return `settings` with `changes` applied. A change whose value is None is ignored."""
    changes = {name: value for name, value in changes.items() if value is not None}
    return _validated(replace(settings, **changes)) if changes else settings


def _validated(settings: Settings) -> Settings:
    require_one_of("refine", settings.refine, _REFINE)
    require_one_of("residual", settings.residual, _RESIDUAL)
    require_count("maxiter", settings.maxiter)
    if settings.leaf is not None:
        require_count("leaf", settings.leaf)
    if not isinstance(settings.truncate, bool | np.bool_):
        raise ValueError(f"truncate must be True or False, not {settings.truncate!r}")
    device, tol = settings.device, settings.tol
    if device is not None and not (isinstance(device, str) and re.fullmatch(r"cpu|cuda(:\d+)?", device)):
        raise ValueError(f"device must be None, 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    if tol is not None and not (isinstance(tol, numbers.Real) and 0 < float(tol) < 1):
        raise ValueError(f"tol must be a number between 0 and 1, not {tol!r}")
    if settings.residual == "extended" and (settings.refine == "none" or tol is not None):
        raise ValueError("residual='extended' refines to the last digit; leave out refine='none' and tol")
    return settings


def require_one_of(name: str, value: object, choices: Sequence[object]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def require_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")


def require_pair(name: str, value: Any, least: int) -> tuple[int, int]:
    sizes = np.asarray(value, object)
    if sizes.shape != (2,) or not all(isinstance(v, int | np.integer) and v >= least for v in sizes):
        raise ValueError(f"{name} must be two integers of at least {least}, not {value!r}")
    return int(sizes[0]), int(sizes[1])


def require_atol(atol: object) -> None:
    if not (atol is None or (isinstance(atol, numbers.Real) and 0 <= float(atol) <= np.inf)):
        raise ValueError(f"atol must be None or a number that is not negative, not {atol!r}")


def _parse_ladder(precision: object) -> tuple[Precision, ...]:
    if not isinstance(precision, tuple | list):
        require_one_of("precision", precision, ["auto", *PRECISIONS])
        return () if precision == "auto" else (PRECISIONS[str(precision)],)
    if not precision:
        raise ValueError("precision is an empty ladder; name at least one format, or pass 'auto'")
    for name in precision:
        require_one_of("each rung of precision", name, list(PRECISIONS))
    if "fp64" in precision[:-1]:
        raise ValueError(f"fp64 can only be the last rung of precision, unlike in {precision!r}")
    return tuple(PRECISIONS[name] for name in precision)
