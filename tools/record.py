"""Record what a few hundred solves give, to show that a change to the code has changed no behaviour.

Each case becomes one line of JSON: the bits of x, the attempts, the report, any warning or error and,
on the simulator, the work that was asked of the device. Record before and after, and compare the files:

    python tools/record.py cpu > before.jsonl
    tools/gpusim/run python tools/record.py cuda > before.jsonl
    mpiexec -n 4 python tools/record.py cpu --grid 2 2 > before.jsonl

Only public names are used, so any version of tcsolve will do. Bits repeat on one machine only.
"""

import argparse
import contextlib
import dataclasses
import gc
import hashlib
import json
import os
import warnings
from functools import partial

import numpy as np

import tcsolve

LADDER = "fp16", "fp32", "fp64"


def normal(*shape, dtype=float):
    real, imaginary = np.random.default_rng(shape).standard_normal((2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def spectrum(values, m=None, dtype=float, hermitian=False):
    n = len(values)
    left = np.linalg.qr(normal(m or n, n, dtype=dtype))[0]
    right = left if hermitian else np.linalg.qr(normal(n + 1, n, dtype=dtype)[1:])[0]
    a = (left * values) @ right.conj().T
    return (a + a.conj().T) / 2 if hermitian else a


def square_systems(n):
    """Yield a name, A, and SciPy's arguments."""
    a, falling = normal(n, n), partial(np.geomspace, 1, num=n)
    yield "gaussian", a, {}
    yield "by columns", np.asfortranarray(a), {}
    yield "complex, transposed", normal(n, n, dtype=complex), {"transposed": True}
    yield "float32", a.astype("f"), {}
    yield "dominant", a + n * np.eye(n), {}
    yield "graded", a * falling(1e-30)[:, None] * falling(1e20), {}
    yield "kappa 1e10", spectrum(falling(1e-10)), {}
    yield "kappa 1e18", spectrum(falling(1e-18)), {}
    yield "zero column", a * np.arange(n), {}
    yield "growth", np.c_[(np.eye(n) - np.tri(n, k=-1))[:, :-1], np.ones(n)], {}
    yield "NaN", np.where(a > 2, np.nan, a), {"check_finite": False}
    yield "hermitian", spectrum(falling(1e-3), dtype=complex, hermitian=True), {}
    yield "indefinite", a + a.T + 6 * np.eye(n), {}
    yield "positive", spectrum(falling(1e-9), hermitian=True), {"assume_a": "pos", "lower": True}
    yield "not positive", spectrum(np.r_[np.ones(n - 1), -1e-6], hermitian=True), {"assume_a": "pos"}
    for dtype in "df":
        b = (a / n + np.eye(n)).astype(dtype)
        yield f"triangular {dtype}", np.triu(b), {}
        yield f"tridiagonal {dtype}", b, {"assume_a": "tridiagonal"}
        yield f"diagonal {dtype}", np.diag(b.diagonal()), {}


def fits(n):
    tall = normal(2 * n, n)
    yield "tall", tall, {}
    yield "wide, complex", normal(n, 2 * n, dtype=complex), {}
    yield "float32", tall.astype("f"), {}
    yield "graded", tall * np.geomspace(1, 1e-20, n), {}
    yield "kappa 1e9", spectrum(np.geomspace(1, 1e-9, n), 2 * n), {}
    yield "cut off", spectrum(np.geomspace(1, 1e-9, n), 2 * n), {"cond": 1e-4}
    yield "repeated column", np.c_[tall, tall[:, 0]], {}
    yield "zero column", tall * np.arange(n), {}


def reuse(a, b, transposed=False, cond=None, **options):
    with tcsolve.factorize(a, **options) as solver:
        steps = [repr(solver), solver.solve_with_report(b), solver.solve(b * 1j), repr(solver)]
        steps.append(solver.solve_with_report(normal(a.shape[1], 2, dtype=complex), "T"))
        return [*steps, solver.aspreconditioner().shape]


def kept_factors(a, b, transposed=False, check_finite=True, assume_a=None, lower=False):
    """Use SciPy's pairs and a solver with the default options, and then again when they are warm."""
    if assume_a == "pos":
        factored = tcsolve.cho_factor(a, lower)
        steps = [tcsolve.cho_solve(factored, sides) for sides in (b, b, b * 1j)]
    else:
        factored = tcsolve.lu_factor(a, check_finite=check_finite)
        steps = [tcsolve.lu_solve(factored, b, trans) for trans in (0, 0, 1, 2)]
    steps.append(tuple(factored.slogdet()))
    solver = tcsolve.factorize(a, check_finite=check_finite, assume_a=assume_a, lower=lower)
    steps += [solver.solve(b), solver.solve(b), solver.solve(b, "T"), solver.solve(b, refine="none")]
    return [*steps, solver.solve_with_report(b), tuple(solver.slogdet())]


def precondition(a, b, **options):
    return tcsolve.factorize(a, **options).aspreconditioner() @ b


def cases(put, n):
    """Yield a name and a call. `put` moves a matrix to the device, or spreads it over the ranks."""
    for problems, call in ((square_systems, tcsolve.solve_with_report), (fits, tcsolve.lstsq_with_report)):
        for name, a, arguments in problems(n):
            b, there = normal(len(a), dtype=a.dtype), put(a)
            for precision in ("auto", LADDER, "fp16"):
                label = f"{call.__name__}, {name}, {precision}"
                yield label, partial(call, there, b, precision=precision, maxiter=25, **arguments)
            yield f"reuse after {label}", partial(reuse, there, b, precision=LADDER, maxiter=25, **arguments)
    a, tall, b = put(normal(n, n)), put(normal(2 * n, n)), normal(n, 3)
    for options in (
        *({"precision": name} for name in ("bf16", "tf32", "fp16x3", "fp32", "fp64")),
        *({"precision": "fp16", "refine": name} for name in ("gmres-ir", "classical", "none")),
        {"precision": LADDER, "residual": "extended"},
        {"precision": "fp16", "tol": 1e-6, "leaf": 16},
    ):
        yield f"solve, {options}", partial(tcsolve.solve_with_report, a, b, **options)
        yield f"lstsq, {options}", partial(tcsolve.lstsq, tall, normal(2 * n, 2), **options)
    for precision in ("auto", "fp64", LADDER):
        for name, sides in (
            ("many columns", normal(n, 300)),
            ("no column", b[:, :0]),
            ("a lost column", b * [1, np.inf, 0]),
            ("a stack", normal(2, n, 2, dtype=complex)),
        ):
            for call in (tcsolve.solve, tcsolve.solve_with_report):
                options = {"precision": precision, "check_finite": False}
                yield f"{call.__name__}, {name}, {precision}", partial(call, a, sides, **options)
    yield "an infinite b", partial(reuse, a, b * np.inf, precision=LADDER)


def cases_of_one_process(put, large):
    stack, b = normal(5, 12, 12) + 5 * np.eye(12), normal(5, 12, 2)
    doubtful = np.concatenate([stack, spectrum(np.geomspace(1, 1e-17, 12))[None]])
    for call in (tcsolve.solve, tcsolve.solve_with_report, tcsolve.lstsq, tcsolve.lstsq_with_report):
        for name, a, sides, options in (
            ("plain", stack, b, {}),
            ("float32", stack.astype("f"), b.astype("f"), {}),
            ("triangular", np.tril(stack), b, {}),
            ("doubtful", doubtful, b[0], {}),
            ("tall", normal(3, 20, 12), normal(20), {}),
            ("fp16", stack[:2], b[0], {"precision": "fp16"}),
            ("empty", stack[:0], b[0], {}),
        ):
            yield f"{call.__name__}, a batch, {name}", partial(call, put(a), sides, **options)
    yield "a preconditioner", partial(precondition, put(stack[0]), put(b[0]), precision="fp16")
    for name, a, arguments in square_systems(40):
        yield f"kept factors, {name}", partial(kept_factors, put(a), normal(40, dtype=a.dtype), **arguments)
    yield "a batch, positive", partial(tcsolve.solve_with_report, put(stack @ stack.swapaxes(1, 2)), b)
    a = normal(large, large)
    for name, matrix in (("gaussian", a), ("positive", a @ a.T), ("dominant", a + large * np.eye(large))):
        yield f"large, {name}", partial(reuse, put(matrix), normal(large, large // 6))


def cases_of_little_memory(cupy, n):
    """A host matrix that is uploaded, that is streamed, and that ends on the CPU."""
    a, b, pool = spectrum(np.geomspace(1, 1e-9, n)), normal(n), cupy.get_default_memory_pool()

    def solve(bytes_per_entry):
        pool.set_limit(pool.total_bytes() + bytes_per_entry * n * n)
        try:
            return tcsolve.solve_with_report(a, b, precision=("fp16", "fp64"), maxiter=10)
        finally:
            pool.set_limit(0)

    for bytes_per_entry in (40, 24, 18, 13, 4):
        yield f"{bytes_per_entry} bytes an entry", partial(solve, bytes_per_entry)


def plain(value):
    """Return `value` as JSON data, with a checksum for each array and without the times."""
    if isinstance(value, tcsolve.Report):
        data = value.to_dict()
        for attempt in data["attempts"]:
            attempt |= {name: list(attempt[name]) for name in ("seconds", "factor_seconds")}
        return data
    if isinstance(value, tuple | list) or getattr(value, "dtype", None) == np.dtype(object):
        return [plain(item) for item in value]
    if hasattr(value, "dtype"):
        bits = hashlib.sha256(value.tobytes()).hexdigest()[:16]
        return f"{type(value).__module__} {value.dtype} {value.shape} {bits}"
    return value


def record(call, ledger):
    with warnings.catch_warnings(record=True) as caught, ledger() as counts:
        warnings.simplefilter("always")
        try:
            result = call()
        except Exception as error:
            result = [repr(error), getattr(error, "x", None), getattr(error, "report", None)]
    data = {"result": plain(result), "warnings": [repr(warning.message) for warning in caught]}
    if counts is not None:
        names = {field.name for field in dataclasses.fields(counts)} - {"log", "trace", "reads", "base_bytes"}
        data["counts"] = {name: getattr(counts, name) for name in names}
    return data


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--grid", type=int, nargs=2, help="spread each matrix over this grid of ranks")
    parser.add_argument("--order", type=int, default=40)
    parser.add_argument("--every", type=int, default=1, help="take only every so manyth case")
    arguments = parser.parse_args()
    os.environ["TCSOLVE_PROFILE"] = f"{os.devnull}/absent"

    xp, ledger, gather = np, contextlib.nullcontext, lambda data: [data]
    if arguments.device == "cuda":
        import cupy as xp

        with contextlib.suppress(ImportError):
            from gpusim import ledger
    if arguments.grid:
        from mpi4py.MPI import COMM_WORLD

        def spread(a):
            return tcsolve.mpi.distribute(xp.asarray(a), COMM_WORLD, arguments.grid, 8)

        every, gather = list(cases(spread, arguments.order)), COMM_WORLD.gather
    else:
        every = [*cases(xp.asarray, arguments.order)]
        every += cases_of_one_process(xp.asarray, 1500 if xp is np else 300)
        if xp is not np:
            every += cases_of_little_memory(xp, 512)
    for name, call in every[:: arguments.every]:
        gc.collect()
        if xp is not np:
            xp.get_default_memory_pool().free_all_blocks()
        if ranks := gather(record(call, ledger)):
            print(json.dumps({"case": name, "ranks": ranks}, sort_keys=True), flush=True)


if __name__ == "__main__":
    main()
