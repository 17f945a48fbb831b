"""Solvers in files and in pickles."""

import contextlib
import copy
import itertools
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
from support import LADDER, assert_contract, geometric, host, normal, relative_error, wilkinson

import tcsolve

EXPONENTS = "row_exponents.npy"
CASES = {
    "lu": lambda: (normal(70, 70), {"precision": "fp16"}),
    "complex, by columns": lambda: (np.asfortranarray(normal(50, 50, dtype=complex)), {"precision": "fp32"}),
    "cholesky": lambda: (
        np.tril(geometric(60, 50, hermitian=True)),
        {"assume_a": "pos", "lower": True, "precision": LADDER},
    ),
    "tall": lambda: (normal(80, 40), {"precision": "fp16"}),
    "wide": lambda: (normal(20, 45, dtype=complex), {}),
    "auto": lambda: (normal(40, 40), {}),
    "single": lambda: (geometric(30, 10, hermitian=True).astype("f"), {"tol": 1e-6, "maxiter": 20}),
    "qr": lambda: (np.asfortranarray(wilkinson(70)), {"residual": "extended"}),
    "banded": lambda: (np.triu(np.tril(normal(30, 30), 1), -1), {}),
    "empty": lambda: (np.empty((0, 0)), {}),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "solver.tcs"


@pytest.fixture
def saved(path):
    tcsolve.factorize(normal(6, 6), precision="fp32").save(path)
    return path


def assert_same_bits(first, second, b):
    for trans, side in (("N", b), ("T", normal(first.shape[1]))):
        x, y = first.solve(side, trans), second.solve(side, trans)
        assert (type(x), x.dtype, host(x).tobytes()) == (type(y), y.dtype, host(y).tobytes())


@pytest.mark.parametrize("case", CASES)
def test_a_loaded_solver_gives_the_same_bits(put, path, case, monkeypatch):
    monkeypatch.setattr("tcsolve.matrix.strips._STRIP_BYTES", 4000)
    a, options = CASES[case]()
    solver, b = tcsolve.factorize(put(a), **options), normal(len(a), 3, dtype=a.dtype)
    for _ in range(2):  # before the first solve, and after it
        solver.save(path)
        loaded = tcsolve.load(path)
        assert case == "banded" or repr(loaded).split(",")[0] == repr(solver).split(",")[0]
        if case != "empty":
            assert_same_bits(solver, loaded, b)
    assert loaded.solve(b).shape == (a.shape[1], 3)


def test_it_does_not_factor_again(saved, monkeypatch):
    monkeypatch.delattr("tcsolve.driver.ladder.factor")
    x, report = tcsolve.load(str(saved)).solve_with_report(normal(6))
    assert_contract(normal(6, 6), x, normal(6))
    assert report.precision == "fp32"


def test_stale_factors_are_saved_as_such(put, path, dear_factors):
    a, b = normal(40, 40).clip(-1.5, 1.5), normal(40)
    a[::2, 0] = 2 - 1e-9
    solver = tcsolve.factorize(put(a), precision="fp64")
    solver.update(put(a * 1.0001))
    solver.save(path)
    loaded = tcsolve.load(path)
    assert "earlier matrix" in repr(loaded)
    assert_same_bits(solver, loaded, b)
    assert loaded.slogdet().logabsdet == pytest.approx(np.linalg.slogdet(a * 1.0001)[1], abs=1e-11)


def test_a_loaded_solver_climbs_when_the_saved_one_would(path, two_cores):
    solver, sides = tcsolve.factorize(normal(1500, 1500), device="cpu"), normal(16, 1500)
    for b in sides[:3]:
        solver.solve(b)
    solver.save(path)
    loaded = tcsolve.load(path)
    assert "fp32" in repr(loaded)
    assert all(np.array_equal(solver.solve(b), loaded.solve(b)) for b in sides)
    assert "fp64" in repr(loaded)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["lu", "cholesky", "tall"])
@pytest.mark.parametrize(("maker", "user"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_the_file_does_not_depend_on_the_device(path, case, maker, user):
    a, options = CASES[case]()
    solver, b = tcsolve.factorize(a, device=maker, **options), normal(len(a))
    solver.save(path)
    x, report = tcsolve.load(path, device=user).solve_with_report(b)
    assert relative_error(x, solver.solve(b)) < 1e-11
    assert report.device.startswith(user) and report.emulated == (maker == "cpu")
    assert "factor" not in report.attempts[0].seconds


@pytest.mark.gpu
def test_a_machine_without_a_gpu_loads_it(cupy, path, monkeypatch):
    a, b = normal(40, 40), normal(40)
    tcsolve.factorize(cupy.asarray(a), precision="fp16").save(path)
    monkeypatch.setattr("tcsolve.io.saved.whole.gpu_count", lambda: 0)
    x = tcsolve.load(path).solve(b)
    assert type(x) is np.ndarray
    assert_contract(a, x, b)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("assume_a", [None, "pos", "upper triangular", "tridiagonal"])
def test_small_factors_are_made_again_with_the_same_bits(path, order, assume_a):
    a, b = np.array(normal(105, 105) + 40 * np.eye(105), order=order)[:100, :100], normal(100)
    solver = tcsolve.factorize(a, assume_a=assume_a, overwrite_a=True)
    solver.solve(b, refine="gmres")  # which sets up a ladder beside them
    solver.save(path)
    loaded = tcsolve.load(path)
    assert all(np.array_equal(solver.solve(b, trans), loaded.solve(b, trans)) for trans in "NT")


def test_pickles_and_copies(put):
    solver = tcsolve.factorize(put(normal(30, 30)), precision="fp16")
    for other in (pickle.loads(pickle.dumps(solver)), copy.deepcopy(solver)):
        assert_same_bits(solver, other, normal(30))
    solver.close()
    with pytest.raises(ValueError, match="closed"):
        pickle.dumps(solver)


def test_the_format_is_as_documented(path, kept_ladder):
    a = normal(9, 9, dtype=complex) * 2.0 ** np.arange(9)
    tcsolve.factorize(a, precision="fp64").save(path)
    with np.load(path, allow_pickle=False) as file:
        header, factors = json.loads(file["solver.json"]), file["factors"]
        scaled = 2.0 ** file["row_exponents"][:, None] * file["matrix"] * 2.0 ** file["column_exponents"]
        assert np.array_equal(file["matrix"], a)
        assert (header["format"], header["version"]) == ("tcsolve-solver", 1)
        factored = scaled.conj().T if header["factors"]["of_adjoint"] else scaled
        assert np.allclose((np.tril(factors, -1) + np.eye(9)) @ np.triu(factors), factored[file["order"]])


def test_cholesky_writes_no_stray_memory(path):
    tcsolve.factorize(geometric(40, 10, hermitian=True), precision="fp16").save(path)
    with np.load(path) as file:
        assert not np.triu(file["factors"], 1).any()


@pytest.mark.parametrize("name", ["lu", "cholesky", "qr"])
def test_files_of_format_1_still_load(name):
    path = Path(__file__).with_name("saved") / f"format1-{name}.tcs"
    with np.load(path) as file:
        a = file["matrix"]
    x, report = tcsolve.load(path).solve_with_report(np.ones(len(a)))
    assert relative_error(x, scipy.linalg.lstsq(a, np.ones(len(a)))[0]) < 1e-13
    assert (report.method, len(report.attempts)) == (name, 1) and "factor" not in report.attempts[0].seconds


def test_pickles_of_format_1_still_open():
    kept = pickle.loads((Path(__file__).with_name("saved") / "format1.pickle").read_bytes())
    a, b = np.arange(16.0).reshape(4, 4) % 5 + 9 * np.eye(4), np.ones(4)
    for each in (kept, pickle.loads(pickle.dumps(kept))):
        for matrix, x in [
            (a, each["solver"].solve(b)),
            (a, tcsolve.lu_solve(each["lu"], b)),
            (a, tcsolve.lu_solve(each["lu_fp16"], b)),
            (a + a.T, tcsolve.cho_solve(each["cho"], b)),
            *zip((a, a + a.T), tcsolve.lu_solve(each["lu_batch"], b), strict=True),
        ]:
            assert abs(matrix @ x - b).max() < 1e-14
    assert kept["report"].converged and isinstance(kept["error"], tcsolve.SingularMatrixError)
    assert kept["determinant"] == pytest.approx(tuple(np.linalg.slogdet(a)))
    assert all(function is getattr(tcsolve, function.__name__) for function in kept["functions"])


def test_any_damage_is_named_or_harmless(saved):
    whole, b = saved.read_bytes(), normal(6)
    x, refused = tcsolve.load(saved).solve(b), 0
    flips = (whole[:i] + bytes([whole[i] ^ 1 << i % 8]) + whole[i + 1 :] for i in range(0, len(whole), 3))
    for data in [*flips, *(whole[:i] for i in range(0, len(whole), 41))]:
        saved.write_bytes(data)
        try:
            solver = tcsolve.load(saved)
        except ValueError as error:
            assert str(saved) in str(error)
            refused += 1
        else:
            assert np.array_equal(solver.solve(b), x)
    assert refused > len(whole) / 4


def rewrite(path, change):
    with zipfile.ZipFile(path) as file:
        members = {name: file.read(name) for name in file.namelist()}
    header = json.loads(members["solver.json"])
    change(header, members)
    members["solver.json"] = json.dumps(header)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        for name, data in members.items():
            file.writestr(name, data)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header, _: header.update(version=2), "has format version 2"),
        (lambda header, _: header.update(format="other"), "is not a saved solver"),
        (lambda header, _: header.update(shape=[10**6, 10**6]), "matrix.npy does not hold"),
        (lambda header, _: header.pop("options"), "options"),
        (lambda _, members: members.pop("factors.npy"), "factors.npy"),
        (lambda _, members: members.update({"order.npy": members["row_exponents.npy"]}), "no permutation"),
        (lambda header, _: header["factors"].update(panel=0), "factors.panel must be an integer from 1"),
        (lambda _, members: members.update({EXPONENTS: members[EXPONENTS][:-4] + b"~~~~"}), "power of two"),
    ],
)
def test_a_file_that_was_tampered_with(saved, change, message):
    rewrite(saved, change)
    with pytest.raises(ValueError, match=f"solver.tcs.*{message}"):
        tcsolve.load(saved)


def sections(header):
    return [header, *(value for value in header.values() if isinstance(value, dict))]


def test_keys_and_members_may_be_added(saved):
    def add(header, members):
        members["notes.txt"] = b"from a later release"
        for section in sections(header):
            section.update(note="from a later release", progress={"device": []})

    x = tcsolve.load(saved).solve(normal(6))
    rewrite(saved, add)
    assert np.array_equal(tcsolve.load(saved).solve(normal(6)), x)


ABSURD = [-1, 2.5e300, 10**400, np.nan, np.inf, "nonsense", [], [0, -1], [[]], {"a": 1}]
ODD = [
    None,
    0,
    1,
    1e-300,
    2**31 - 1,
    2**62,
    True,
    False,
    "",
    "lu",
    "cholesky",
    "qr",
    "fp16",
    "taken",
    ["qr"],
    ["fp16"],
]


@pytest.mark.parametrize("case", ["complex, by columns", "cholesky", "wide", "auto"])
def test_any_value_of_any_field_is_refused_or_harmless(path, case):
    a, options = CASES[case]()
    a, b = a[:8, :8] + 3 * np.eye(8) if case != "wide" else a[:5, :8], normal(5 if case == "wide" else 8)
    solver = tcsolve.factorize(a, **options)
    x = solver.solve(b)
    solver.save(path)
    whole = path.read_bytes()
    with np.load(path) as file:
        keys = [
            (i, key) for i, section in enumerate(sections(json.loads(file["solver.json"]))) for key in section
        ]
    for (i, key), value in itertools.product(keys, ABSURD + ODD):
        if key in ("assume_a", "lower", "tol") and not any(value is each for each in ABSURD):
            continue  # these would state another problem
        path.write_bytes(whole)
        rewrite(path, lambda header, _, i=i, change={key: value}: sections(header)[i].update(change))
        try:
            loaded = tcsolve.load(path)
            assert not any(value is each for each in ABSURD) or key == "inverse_norm", (key, value)
        except ValueError as error:
            assert str(path) in str(error), (key, value)
            continue
        with contextlib.suppress(tcsolve.ConvergenceError if key == "maxiter" else ()):
            for _ in range(2):
                assert relative_error(loaded.solve(b), x) < 1e-12, (key, value)
                loaded.update(a)


@pytest.mark.parametrize("key", ["of_adjoint", "stale"])
def test_fp64_factors_of_another_matrix_are_not_trusted(path, key, dear_factors, device):
    a, b = normal(20, 20, dtype=complex), normal(20)
    solver = tcsolve.factorize(a * 1.001 if key == "stale" else a, precision="fp64", device=device)
    if key == "stale":
        solver.update(a)
    solver.save(path)
    rewrite(path, lambda header, _: header["factors"].update({key: not header["factors"][key]}))
    assert tcsolve.load(path).slogdet() == pytest.approx(tuple(np.linalg.slogdet(a)), abs=1e-11)
    assert relative_error(tcsolve.load(path).solve(b, refine="none"), np.linalg.solve(a, b)) < 1e-11


def test_foreign_files(tmp_path, saved):
    np.save(tmp_path / "a.npy", np.eye(3))
    np.savez(tmp_path / "a.npz", matrix=np.eye(3))
    (tmp_path / "a.pkl").write_bytes(pickle.dumps([1, 2]))
    (tmp_path / "empty").touch()
    for name in ("a.npy", "a.npz", "a.pkl", "empty"):
        with pytest.raises(ValueError, match=f"{name} is damaged, or is not a saved solver"):
            tcsolve.load(tmp_path / name)
    with pytest.raises(FileNotFoundError):
        tcsolve.load(tmp_path / "absent")


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch, kept_ladder):
    before, solver = saved.read_bytes(), tcsolve.factorize(np.eye(3) + 1)
    with pytest.raises(OSError, match="does not exist"):
        solver.save(saved.parent / "absent" / "solver.tcs")

    def fail(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("tcsolve.io.saved.whole.write_factors", fail)
    with pytest.raises(OSError, match=r"solver\.tcs: No space left"):
        solver.save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]
