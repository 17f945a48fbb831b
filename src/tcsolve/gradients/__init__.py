"""Derivatives of solves in PyTorch and JAX. A framework's file is imported when it is first needed."""

import sys
from types import ModuleType
from typing import Any

from tcsolve.gradients.arguments import Arguments
from tcsolve.gradients.inverse import Inverse
from tcsolve.matrix.distributed import DistributedMatrix
from tcsolve.matrix.formula import FunctionMatrix
from tcsolve.matrix.inputs.interop import find_tracking, is_instance
from tcsolve.matrix.inputs.validation import follows_b

__all__ = ["Arguments", "Inverse", "find_framework"]
_OLDEST_JAX = 0, 10


def find_framework(a: Any, b: Any) -> ModuleType | None:
    """Return the module for the framework to which x belongs, if that differentiates or traces `a` or `b`."""
    if isinstance(a, DistributedMatrix | FunctionMatrix):  # such a b is refused later, on every rank
        return None
    owner = b if follows_b(a, b) else a
    for value in (a, b):
        if is_instance(value, "jax.core", "Tracer") and is_instance(owner, "jax", "Array"):
            _require_recent(sys.modules["jax"])
            from tcsolve.gradients import in_jax

            return in_jax
        if all(is_instance(each, "torch", "Tensor") for each in (value, owner)) and find_tracking(value):
            from tcsolve.gradients import in_torch

            return in_torch
    return None


def _require_recent(jax: ModuleType) -> None:
    if jax.__version_info__ < _OLDEST_JAX:
        raise ImportError(
            f"JAX {jax.__version__} is too old to trace tcsolve.solve: install JAX "
            f"{_OLDEST_JAX[0]}.{_OLDEST_JAX[1]} or later, or call it outside jit, grad and vmap"
        )
