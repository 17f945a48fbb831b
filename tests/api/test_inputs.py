"""Whatever SciPy solves is solved: arrays of any type, and programs that put our functions in its place."""

import array
import importlib
import re
from importlib.util import find_spec

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse.linalg
from support import assert_contract, host, normal, relative_error

import tcsolve

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies
MISLEADING = ["layout", "requires_grad", "toarray", "todense", "dtype"]


class OnlyConverts:
    def __init__(self, values):
        self._values = values

    def __array__(self, dtype=None, copy=None):
        return self._values


def table(pandas, v):
    names = MISLEADING[: v.shape[-1]]
    return pandas.DataFrame(v, columns=names) if v.ndim == 2 else pandas.Series(v, index=names)


def arrow(pyarrow, v):
    return pyarrow.table(list(v.T), names=MISLEADING[: v.shape[1]]) if v.ndim == 2 else pyarrow.array(v)


# By library: ways to hold small whole numbers, which every type here does exactly.
HOLDERS = {
    "numpy": [
        *(lambda _, v, code=code: v.astype(code) for code in [*"bHqefdgFDG", ">f4", "U8", "S8", "m8[s]"]),
        lambda _, v: v.tolist(),
        lambda _, v: np.ma.masked_array(v, mask=False),
        lambda _, v: v.view(np.recarray),
        lambda _, v: memoryview(v),
        lambda _, v: [array.array("d", row) for row in v] if v.ndim == 2 else tuple(v),
        lambda _, v: OnlyConverts(v),
    ],
    "ml_dtypes": [lambda m, v: v.astype(m.bfloat16), lambda m, v: v.astype(m.float8_e4m3fn)],
    "pandas": [table, lambda m, v: table(m, v.astype(int))],
    "xarray": [lambda m, v: m.DataArray(v, attrs=dict.fromkeys(MISLEADING, "sparse grid"))],
    "pyarrow": [arrow, lambda m, v: arrow(m, v > 0) if v.ndim == 1 else v],
}
holders = st.sampled_from([(name, hold) for name in HOLDERS if find_spec(name) for hold in HOLDERS[name]])


@hypothesis.settings(max_examples=300)
@hypothesis.given(holders, holders, st.integers(2, 4), st.integers(0, 99), st.booleans())
def test_any_holder_of_numbers(of_a, of_b, n, seed, fits):
    rng = np.random.default_rng(seed)
    matrix = rng.integers(0, 3, (n + fits, n)) + 12 * np.eye(n + fits, n)
    side = rng.integers(1, 9, n + fits).astype(float)
    a, b = (hold(importlib.import_module(name), v) for (name, hold), v in ((of_a, matrix), (of_b, side)))
    x = tcsolve.lstsq(a, b)[0] if fits else tcsolve.solve(a, b)
    assert type(x) is np.ndarray
    expected = scipy.linalg.lstsq(matrix, np.asarray(b).astype(complex))[0]
    assert relative_error(x, expected) < 20 * np.finfo(x.dtype).eps


@pytest.mark.parametrize("cond", [np.array(1e-3), np.array([1e-3]), np.float32(1e-3)])
def test_cond_may_be_any_kind_of_number(cond):
    assert tcsolve.lstsq(np.diag([1, 1e-6]), np.ones(2), cond=cond)[2] == 1


@pytest.mark.parametrize(
    ("b", "words"),
    [
        (np.ma.masked_equal([4, 7], 7), "masked entries"),
        (np.array(["4", "seven"]), "must hold numbers"),
        (np.array([4, None]), "must hold numbers"),
        ({"b": [4, 7]}, "it is a dict; pass an array"),
        (np.zeros(2, "f,f"), "must hold numbers"),
        (np.array([4, "NaT"], "m8[s]"), "NaN"),
    ],
)
def test_what_is_no_number_is_refused(b, words):
    for function in (tcsolve.solve, tcsolve.lstsq):
        with pytest.raises(ValueError, match=words):
            function([[2, 1], [1, 3]], b)


@pytest.mark.parametrize("a", [scipy.sparse.linalg.aslinearoperator(np.tri(3)), lambda x: np.cumsum(x)])
def test_an_operator_gets_advice_that_applies(a):
    b = np.arange(3.0)
    for call in (tcsolve.solve, tcsolve.lstsq, lambda a, b: tcsolve.factorize(a), tcsolve.lu_factor):
        with pytest.raises(ValueError, match=r"needs the entries.*gmres") as caught:
            call(a, b)
    recipe = re.search(r"np\.column_stack\(.*\)(?=;)", str(caught.value))[0]
    entries = eval(recipe, {"np": np, "a": a, "n": 3})
    assert np.allclose(a(tcsolve.solve(entries, b)), b)


def test_our_functions_may_replace_those_that_they_imitate(put, xp, monkeypatch):
    deficient, b = np.c_[np.ones(9), np.arange(9), np.zeros(9)], normal(9)
    expected, stack = scipy.linalg.lstsq(deficient, b)[0], normal(3, 9, 9)
    for module in {scipy.linalg, np.linalg, xp.linalg}:
        monkeypatch.setattr(module, "solve", tcsolve.solve)
        monkeypatch.setattr(module, "lstsq", tcsolve.lstsq)
    for precision in ("auto", "fp64"):
        assert relative_error(scipy.linalg.lstsq(put(deficient), b, precision=precision)[0], expected) < 1e-14
    for a, x in zip(stack, host(np.linalg.solve(put(stack), b)), strict=True):
        assert_contract(a, x, b)
