"""The systems that both frameworks differentiate, and how a test asks for a framework."""

import importlib
import os
import re
from functools import partial

import numpy as np
import pytest
from support import ROOT, normal

import tcsolve

MIRRORED = [{"assume_a": name, "lower": lower} for name in ("sym", "her", "pos") for lower in (False, True)]
UNMIRRORED = ["general", "diagonal", "tridiagonal", "banded", "upper triangular", "lower triangular"]
STRUCTURES = [{}, *MIRRORED, *({"assume_a": name} for name in UNMIRRORED)]
SHAPES = [  # of a and of b
    ((3, 3), (3,)),
    ((2, 3, 3), (3,)),
    ((3, 3), (2, 3, 2)),
    ((2, 1, 3, 3), (3, 3, 1)),
    ((1, 2, 3, 3), (2, 1, 3, 2)),
    ((), ()),
    ((1,), (3,)),
    ((1, 1), (2, 3, 2)),
]
EMPTY_SHAPES = [((0, 0), (0,)), ((3, 3), (3, 0)), ((0, 3, 3), (3, 2)), ((3, 3), (0, 3, 2))]
# The shape of a, and options: one small matrix, a stack, the ladder by size, and the ladder by choice.
ROUTES = [((5, 5), {}), ((4, 5, 5), {}), ((130, 130), {}), ((2, 5, 5), {"precision": "fp16"})]


def keep(kind, dtype):
    """Factor once. Return the function from b to x, the same from NumPy, and a b."""
    shape = {"batch": (2, 1, 5, 5), "tall": (7, 5)}.get(kind, (5, 5))
    a = normal(*shape, dtype=dtype) + 4 * np.eye(*shape[-2:])
    if kind == "cho_solve":
        a = a @ a.conj().T
        return partial(tcsolve.cho_solve, tcsolve.cho_factor(a)), partial(np.linalg.solve, a), sides(5, 2)
    if kind == "batch":
        solve = partial(tcsolve.lu_solve, tcsolve.lu_factor(a), trans=1)
        return solve, partial(np.linalg.solve, a.mT), sides(3, 5, 1)
    if kind == "lu_solve":
        solve = partial(tcsolve.lu_solve, tcsolve.lu_factor(a), trans=2)
        return solve, partial(np.linalg.solve, a.conj().T), normal(5, dtype=complex)
    solver = tcsolve.factorize(a, precision="fp16" if kind == "ladder" else "auto")
    return solver.solve, np.linalg.pinv(a).__matmul__, normal(len(a), dtype=dtype)


KEPT = "small", "ladder", "tall", "lu_solve", "cho_solve", "batch"


def count_factorizations(shape, options, on_gpu, solves):
    """How many factorizations so many solves take on one of the ROUTES."""
    if options:
        return shape[0]
    return solves if on_gpu or len(shape) > 2 else 1


def require(name):
    """Import a framework. Without it the tests skip, unless the environment says that it has to be there."""
    if os.environ.get("TCSOLVE_TEST_FRAMEWORKS") == "required":
        return importlib.import_module(name)
    return pytest.importorskip(name)


def run_example(framework):
    """Run the manual's examples for a framework, and return their variables."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/gradients.md").read_text(), re.DOTALL)
    code = "\n".join(block for block in blocks if f"import {framework}" in block)
    exec(code, variables := {})
    return variables


def label(value):
    return "-".join(map(str, value.values())) or "default" if isinstance(value, dict) else None


def matrices(*shape, dtype=float, seed=0):
    """Neither symmetric nor sparse, but well conditioned, and definite, whichever part is read."""
    n = shape[-1] if shape else 1
    identity = np.eye(n).reshape(shape[-2:])
    return np.array(normal(*shape, dtype=dtype, seed=seed) / (4 * max(n, 1)) + 2 * identity, dtype)


def sides(*shape, dtype=float, seed=1):
    return np.array(normal(*shape, dtype=dtype, seed=seed))


def assert_close(found, expected, tolerance=1e-11):
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert abs(found - expected).max(initial=0) <= tolerance * abs(expected).max(initial=0)
