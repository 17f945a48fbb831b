"""Keep `torch.compile` out of this package, whose NumPy it would rewrite. PyTorch is never imported here."""

import sys
from collections.abc import Callable
from functools import cache, wraps
from inspect import isfunction
from types import ModuleType
from typing import Any

# Methods that Python or SciPy calls for the user.
_CALLED_BACK = "__matmul__", "__getstate__", "__setstate__", "_apply", "_solve_arrays"


@cache
def _disable(function: Callable[..., Any]) -> Any:
    return sys.modules["torch"].compiler.disable(function)


def _leave_the_graph(function: Callable[..., Any]) -> Any:
    return _disable(function) if "torch._dynamo" in sys.modules else function


# This is the mark of `torch.compiler.disable`. Tracing `sys.modules` fails if it changes meanwhile.
vars(_leave_the_graph)["_torchdynamo_disable"] = True


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function`, as a break in the graph of any compiled code that calls it."""

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        # A break inside a loop makes the compiler give up this frame for good. It would otherwise compile
        # it anew for each function and each kind of argument, until it warned of its limit.
        target = None
        while target is None:
            target = _leave_the_graph(function)
        return target(*arguments, **keywords)

    return call


def break_graphs_at(*owners: ModuleType | type) -> None:
    """Make `uncompiled` the public functions of these modules, and the public methods of these classes."""
    for owner in owners:
        for name, value in list(vars(owner).items()):
            if isinstance(owner, type):
                if isfunction(value) and (name[0] != "_" or name in _CALLED_BACK):
                    setattr(owner, name, uncompiled(value))
            elif isfunction(value) and name in owner.__all__:
                setattr(owner, name, entry := uncompiled(value))
                setattr(sys.modules[value.__module__], name, entry)
                entry.__module__ = owner.__name__  # so that a pickle holds its public name
