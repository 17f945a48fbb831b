"""JAX: its own checker, its transforms against its own rules, and the life of the factors."""

from functools import partial

import numpy as np
import pytest
from gradient_cases import (
    EMPTY_SHAPES,
    KEPT,
    ROUTES,
    SHAPES,
    STRUCTURES,
    assert_close,
    count_factorizations,
    keep,
    label,
    matrices,
    require,
    run_example,
    sides,
)
from scipy.linalg import LinAlgWarning
from support import assert_contract, normal

import tcsolve

jax = require("jax")
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_disable_most_optimizations", True)  # LLVM's, which take most of these tests' time
jax.devices()  # its backends start once, so that has to be before any test hides the GPU
jnp, lax, check_grads = jax.numpy, jax.lax, require("jax.test_util").check_grads
pytestmark = pytest.mark.frameworks
BOTH = 0, 1
eager_and_compiled = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


@pytest.fixture(autouse=True)
def x64():
    """For every thread, and on the CPU unless a test puts its arrays elsewhere."""
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    with jax.default_device(jax.devices("cpu")[0]):
        yield
    jax.config.update("jax_enable_x64", before)


@pytest.fixture
def place(device):
    if device != "cpu" and jax.default_backend() != "gpu":
        pytest.skip("JAX sees no GPU")
    return jax.devices("cpu" if device == "cpu" else "gpu")[0]


def assert_same(found, expected, tolerance=1e-11):
    for pair in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_close(*pair, tolerance)


def check(function, *inputs, order=1):
    """Compare with differences, forward and reverse. Those are given NumPy arrays, which need no tracing."""
    check_grads(function, inputs, order, eps=1e-5, atol=1e-6, rtol=1e-6)


def loss(solve, a, b):
    return (solve(a, b) ** 3).sum()


def solve_by_qr(a, b):
    """JAX's own rules, which compile in less time around a QR than in `jnp.linalg.solve`."""
    q, r = jnp.linalg.qr(lax.stop_gradient(a))
    inverse = jax.scipy.linalg.solve_triangular(r, q.T)
    return lax.custom_linear_solve(lambda x: a @ x, b, lambda _, v: inverse @ v, lambda _, v: v @ inverse)


ours, theirs = partial(loss, tcsolve.solve), partial(loss, solve_by_qr)


def exact_gradients(a, b):
    """Those of `loss`, for b with columns."""
    x = np.linalg.solve(a, b)
    y = np.linalg.solve(a.mT, 3 * x**2)
    return -y @ x.mT, y


@pytest.mark.parametrize("structure", STRUCTURES, ids=label)
@pytest.mark.parametrize("transposed", [False, True])
def test_the_checker_passes_for_every_structure(structure, transposed):
    a, b = matrices(2, 3, 3, dtype=complex), sides(2, 3, 2, dtype=complex)
    check(partial(tcsolve.solve, transposed=transposed, **structure), a, b)


@pytest.mark.parametrize(
    "options", [{"assume_a": "her"}, {"precision": "fp16", "transposed": True}], ids=label
)
def test_the_checker_passes_under_jit(options):
    a, b = matrices(2, 3, 3, dtype=complex), sides(2, 3, 2, dtype=complex)
    solve = partial(tcsolve.solve, **options)
    assert np.array_equal(jax.jit(solve)(a, b), solve(a, b))
    check(jax.jit(solve), a, b, order=1 if "precision" in options else 2)


@pytest.mark.parametrize(("a_shape", "b_shape"), SHAPES)
def test_shapes_follow_scipy(a_shape, b_shape):
    a, b = matrices(*a_shape), sides(*b_shape)
    x, of_b = jax.jit(lambda a, b: (tcsolve.solve(a, b), jax.grad(ours, 1)(a, b)))(a, b)
    assert_close(x, tcsolve.solve(a, b))
    assert of_b.shape == b.shape
    assert np.vdot(of_b, b) == pytest.approx(3 * ours(a, b))  # the loss is of degree 3 in b


@pytest.mark.parametrize(
    ("wrap", "a_shape", "b_shape"),
    [(partial, *EMPTY_SHAPES[1]), *((jax.jit, *each) for each in EMPTY_SHAPES)],
)
def test_an_empty_system_has_zero_gradients(wrap, a_shape, b_shape):
    a, b = matrices(*a_shape), sides(*b_shape)
    x, backward = jax.vjp(wrap(tcsolve.solve), a, b)
    assert_same((x, backward(x)), (tcsolve.solve(a, b), (0 * a, 0 * b)))


@pytest.mark.parametrize(("a_dtype", "b_dtype"), [(float, complex), (complex, float)])
@pytest.mark.parametrize("options", [{"assume_a": "her"}, {"precision": "fp32"}], ids=label)
def test_real_beside_complex(a_dtype, b_dtype, options):
    check(partial(tcsolve.solve, **options), matrices(2, 3, 3, dtype=a_dtype), sides(2, 3, 2, dtype=b_dtype))


@pytest.mark.parametrize("kind", [np.array, list, jnp.array])
def test_the_other_array_may_be_of_any_kind(kind):
    a, b = [[4, 1], [2, 5]], [1, 2]
    check(lambda b: tcsolve.solve(kind(a), b), np.array(b, float))
    check(lambda a: tcsolve.solve(a, kind(b)), np.array(a, float))


@eager_and_compiled
@pytest.mark.parametrize("kind", [np.array, np.ndarray.tolist], ids=["array", "list"])
def test_one_jax_array_makes_x_one(wrap, kind):
    a, b = matrices(3, 3), sides(3)
    of_b = wrap(lambda b: (x := tcsolve.solve(kind(a), b)).at[0].set(x[0]))(jnp.asarray(b))
    of_a = wrap(lambda a: (x := tcsolve.solve(a, kind(b))).at[0].set(x[0]))(jnp.asarray(a))
    assert_same([of_b, of_a], 2 * [np.linalg.solve(a, b)])


def test_no_derivative_in_b_changes_the_framework_of_x():
    torch, a, b = require("torch"), matrices(3, 3), sides(3)
    assert torch.is_tensor(tcsolve.solve(torch.tensor(a), jnp.asarray(b)))
    with pytest.raises(ValueError, match="one framework at a time"):
        jax.jit(partial(tcsolve.solve, torch.tensor(a)))(b)
    with pytest.raises(ValueError, match="one framework at a time"):
        tcsolve.solve(jnp.asarray(a), torch.tensor(b, requires_grad=True))


def test_types_follow_scipy():
    for a, b, x in ["fff", "fdd", "ifd", "fFF", "dFD", ("bfloat16", "e", "f")]:
        arguments = jax.ShapeDtypeStruct((2, 2), jnp.dtype(a)), jax.ShapeDtypeStruct((2,), jnp.dtype(b))
        assert jax.eval_shape(tcsolve.solve, *arguments).dtype == x


@eager_and_compiled
def test_without_x64_singles_are_solved_and_doubles_are_warned_of(wrap):
    jax.config.update("jax_enable_x64", False)
    a, b = matrices(3, 3, dtype="f"), sides(3, 1, dtype="f")
    assert_same(wrap(jax.grad(ours, BOTH))(a, b), exact_gradients(a, b), 1e-5)
    with pytest.warns(LinAlgWarning, match="float64.*float32.*jax_enable_x64"):
        gradient = wrap(jax.grad(lambda b: ours(a.astype(float), b)))(b)
    assert_same(gradient, exact_gradients(a, b)[1], 1e-5)


def pulled_back(f):
    def pull(*arrays):
        x, backward = jax.vjp(f, *arrays)
        return backward(x)

    return pull


AFTER_THE_BLOCK = {  # transforms whose rules run once the function has returned
    "vjp": pulled_back,
    "vjp-jit": lambda f: pulled_back(jax.jit(f)),
    "jit-vjp-vjp": lambda f: jax.jit(pulled_back(pulled_back(f))),
    "jit-vmap-remat": lambda f: jax.jit(jax.vmap(pulled_back(jax.checkpoint(f)), (None, 0))),
    "linearize": lambda f: lambda *v: jax.linearize(f, *v)[1](*v),
}


@pytest.mark.parametrize("name", AFTER_THE_BLOCK)
@pytest.mark.parametrize(("dtype", "assume_a"), [(float, None), (complex, "her")])
def test_derivatives_keep_the_precision_of_an_x64_block(name, dtype, assume_a):
    def solve(a, b):
        with jax.enable_x64(True):
            return tcsolve.solve(a, b, assume_a=assume_a)

    a, b = jnp.asarray(matrices(3, 3, dtype=dtype)), jnp.asarray(sides(3, 3, 1, dtype=dtype))
    expected = AFTER_THE_BLOCK[name](solve)(a, b)
    jax.config.update("jax_enable_x64", False)
    assert_same(AFTER_THE_BLOCK[name](solve)(a, b), expected)


def test_a_matrix_that_is_singular_in_float32_has_jaxs_gradient_in_an_x64_block():
    def first(solve, scale):
        with jax.enable_x64(True):
            a = jnp.array([[1, 1], [1, 1 + 3e-9]]) * scale.astype(float)
            return solve(a, jnp.array([1.0, 2]))[0].astype("f")

    jax.config.update("jax_enable_x64", False)
    assert_same(*(jax.grad(partial(first, f))(jnp.ones(())) for f in (tcsolve.solve, jnp.linalg.solve)), 1e-5)


def test_an_old_jax_is_named(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 9, 2))
    monkeypatch.setattr(jax, "__version__", "0.9.2")
    with pytest.raises(ImportError, match=r"JAX 0\.9\.2 is too old.*0\.10 or later"):
        jax.grad(ours)(np.eye(2), np.ones(2))
    assert tcsolve.solve(jnp.eye(2), jnp.ones(2)).tolist() == [1, 1]


@pytest.mark.parametrize("options", [{}, {"precision": "fp32"}], ids=label)
def test_detected_structure_has_a_full_gradient(options):
    a, b = matrices(3, 3), sides(3, 1)
    for each in (np.diag(a.diagonal()), np.triu(a), a + a.T):
        found = jax.grad(partial(loss, partial(tcsolve.solve, **options)), BOTH)(each, b)
        assert_same(found, exact_gradients(each, b))


def pair(v):
    return jnp.stack([v, v + v**2 / 8])


def scanned(f):
    return lambda a, b: lax.scan(lambda c, m: (c + f(m, c) / 8, None), b, pair(a))[0].sum()


TRANSFORMS = {  # and how many factorizations each needs; a batch of small matrices needs one for each solve
    "hessian": (lambda f: jax.hessian(f, BOTH), 1),
    "rev-rev": (lambda f: jax.jacrev(jax.jacrev(f, 1)), 1),
    "fwd-fwd": (lambda f: jax.jacfwd(jax.jacfwd(f)), 1),
    "vmap-grad": (lambda f: lambda a, b: jax.vmap(jax.grad(f, BOTH))(pair(a), pair(b)), 2),
    "grad-vmap-a": (lambda f: jax.grad(lambda a, b: jax.vmap(f, (2, None))(pair(a).T, b).sum(), BOTH), 2),
    "vmap-vmap": (
        lambda f: lambda a, b: jax.vmap(jax.vmap(jax.grad(f), (0, None)), (None, 1))(pair(a), pair(b).T),
        2,
    ),
    "two-solves": (lambda f: jax.hessian(lambda a, b: f(a.T, b * f(a, b)), 1), 2),
    "scan": (lambda f: lambda a, b: jax.jvp(jax.grad(scanned(f), BOTH), (a, b), (a**2, b)), 2),
    "remat": (lambda f: jax.value_and_grad(jax.checkpoint(f), BOTH), 2),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_compiled_transforms_agree_with_jax_and_reuse_the_factors(name, factorizations):
    a, b = matrices(3, 3), sides(3)
    transform, count = TRANSFORMS[name]
    found = jax.block_until_ready(jax.jit(transform(ours))(a, b))
    assert len(factorizations) == count
    assert_same(found, jax.jit(transform(theirs))(a, b))


def test_eager_transforms_reuse_the_factors(factorizations):
    a, b = matrices(2, 130, 130), sides(2, 130, 1)
    found = jax.jvp(jax.vmap(jax.grad(ours, BOTH)), (a, b), (a, 0 * b))
    assert len(factorizations) == len(a)
    of_a, of_b = exact_gradients(a, b)
    assert_same(found, ((of_a, of_b), (-4 * of_a, -3 * of_b)))  # their degrees in a


def test_a_branch_that_vmap_does_not_take_raises_nothing():
    def branching(a, b):
        return lax.cond(a[0, 0] > 0, ours, lambda *_: 0.0, a, b)

    a, b = matrices(2, 3, 3) * [[[1]], [[-1]]], sides(2, 3, 1)
    found = jax.jit(jax.vmap(jax.grad(branching, BOTH)))(a, b)
    assert_same(found, [each * [[[1]], [[0]]] for each in exact_gradients(a, b)])


@eager_and_compiled
@pytest.mark.parametrize("options", [{}, {"assume_a": "pos"}, {"precision": "fp16"}], ids=label)
def test_an_unchecked_singular_matrix_gives_nan_and_spoils_no_other_branch(wrap, options):
    solve = partial(tcsolve.solve, check_finite=False, **options)

    def branching(a, b):
        return lax.cond(a[2, 2] > 0, partial(loss, solve), lambda *_: 0.0, a, b)

    def total(a, b):
        return jax.vmap(branching, (0, None))(a, b).sum()

    good, b = matrices(3, 3) + matrices(3, 3).T, sides(3, 1)
    a = np.stack([good * np.outer([1, 1, 0], [1, 1, 0]), good])
    with pytest.warns(LinAlgWarning, match="x is NaN.*index 0"):
        x = np.asarray(wrap(jax.vmap(solve, (0, None)))(a, b))
        of_a, of_b = jax.block_until_ready(wrap(jax.grad(total, BOTH))(a, b))
    assert np.isnan(x[0]).all()
    assert_contract(good, x[1], b)
    assert_same((of_a[1], of_b), jax.grad(partial(loss, solve), BOTH)(good, b))
    assert not of_a[0].any()
    with pytest.raises(np.linalg.LinAlgError):
        solve(jnp.asarray(a), b)  # which is not traced


@pytest.mark.parametrize("shared", BOTH)
def test_shard_map_sums_the_gradient_of_a_shared_array(shared):
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "i")
    arrays, specs = [matrices(2, 3, 3), sides(2, 3, 1)], [jax.P("i"), jax.P("i")]
    arrays[shared], specs[shared] = arrays[shared][:1], jax.P()
    solve = jax.shard_map(tcsolve.solve, mesh=mesh, in_specs=tuple(specs), out_specs=jax.P("i"))
    found = jax.jit(jax.grad(partial(loss, solve), shared))(*arrays)
    assert_same(found, exact_gradients(*arrays)[shared].sum(axis=0, keepdims=True))


@pytest.mark.parametrize(("shape", "options"), ROUTES, ids=label)
def test_a_derivative_factors_only_small_batches_again(shape, options, place, factorizations):
    a, b = matrices(*shape), sides(*shape[:-1], 1)
    gradient = jax.grad(partial(loss, partial(tcsolve.solve, **options)), BOTH)
    first, second = jax.jit(lambda *v: jax.jvp(gradient, v, v))(*jax.device_put((a, b), place))
    expected = exact_gradients(a, b)
    assert_same((first, second), (expected, [-each for each in expected]))  # each is of degree −1
    assert len(factorizations) == count_factorizations(shape, options, place.platform != "cpu", solves=4)
    assert first[0].devices() == {place}


def test_a_solve_can_be_transposed_in_b_alone():
    a, b = matrices(3, 3, dtype=complex), sides(3, dtype=complex)
    assert_same(jax.linear_transpose(partial(tcsolve.solve, a), b)(b), np.linalg.solve(a.T, b))
    with pytest.raises(ValueError, match="linear in b alone"):
        jax.linear_transpose(lambda a: tcsolve.solve(a, b), a)(b)


def test_eager_factors_live_as_long_as_their_vjp_function(alive, factorizations):
    a, b = matrices(3, 3), sides(3, 1)
    backwards = [jax.vjp(ours, scale * a, b)[1] for scale in (1, 2)]
    for _ in range(2):
        assert_same([f(1.0) for f in backwards], [exact_gradients(scale * a, b) for scale in (1, 2)])
    assert len(factorizations) == alive() == 2
    del backwards
    assert alive() == 0


@pytest.mark.parametrize(
    ("step", "most"),
    [
        (jax.grad(ours), 0),
        (jax.jit(ours), 0),
        (jax.jit(jax.grad(ours)), 1),
        (jax.grad(jax.jit(ours)), 1),
        (jax.jit(jax.value_and_grad(jax.checkpoint(ours))), 1),
        (jax.jit(lambda a, b: jax.value_and_grad(ours)(a, b)[0]), 0),
        (jax.jit(jax.grad(scanned(ours))), 2),
    ],
    ids=["eager", "no derivative", "jit-grad", "grad-jit", "remat", "unused", "scan"],
)
def test_a_training_loop_gathers_no_factors(step, most, alive):
    for seed in range(5):
        jax.block_until_ready(step(matrices(3, 3, seed=seed), sides(3)))
    assert alive() == most


def test_a_late_vjp_of_a_compiled_solve_factors_again(factorizations):
    a, b, compiled = matrices(3, 3), sides(3, 1), jax.jit(ours)
    backward = jax.vjp(compiled, a, b)[1]
    for count in (2, 4):  # the factors wait for their first use, but not for a second
        jax.block_until_ready(jax.grad(compiled)(a.T, b))
        assert_same(backward(1.0), exact_gradients(a, b))
        assert len(factorizations) == count


def test_a_ticket_never_selects_the_factors_of_another_matrix():
    a, b = matrices(2, 3, 3), sides(2, 3, 1)
    backwards = jax.vmap(lambda a, b: jax.vjp(jax.jit(ours), a, b)[1])(a, b)
    reverse = jax.tree.map(lambda residual: residual[::-1], backwards)
    assert_same(jax.vmap(lambda f: f(1.0))(reverse), exact_gradients(a[::-1], b[::-1]))
    assert_same(jax.tree.map(lambda residual: residual[1], backwards)(1.0), exact_gradients(a[1], b[1]))


def test_a_compiled_solve_keeps_subnormal_numbers():
    a, b = np.array([[1, 1e-310], [0, 1]]), np.array([0, 1e100])
    assert jax.jit(tcsolve.solve)(a, b).tolist() == pytest.approx([-1e-210, 1e100], rel=1e-9, abs=0)


@pytest.mark.parametrize(
    ("a", "error", "words"),
    [(np.ones((2, 2)), tcsolve.SingularMatrixError, "singular"), (np.eye(2) * np.nan, ValueError, "NaN")],
)
def test_errors_reach_the_caller(a, error, words):
    with pytest.raises(error, match=words):
        jax.grad(ours)(a, np.ones(2))
    for function in (ours, jax.grad(ours)):
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=words):
            jax.block_until_ready(jax.jit(function)(a, np.ones(2)))


@eager_and_compiled
def test_warnings_reach_the_caller(wrap):
    with pytest.warns(LinAlgWarning, match="ill-conditioned"):
        jax.block_until_ready(wrap(jax.grad(ours))(np.diag([1, 1e-18]), np.ones(2)))


def test_the_manuals_example(factorizations):
    gradients = np.asarray(run_example("jax")["gradients"])
    assert gradients == pytest.approx(np.tile([[0, 0], [-0.08, -0.16]], (5, 1, 1)))
    assert len(factorizations) == 1


@eager_and_compiled
@pytest.mark.parametrize(("kind", "dtype"), [*zip(KEPT, [float, complex] * 3, strict=True)])
def test_kept_factors_pass_the_checker(wrap, kind, dtype, factorizations):
    solve, reference, b = keep(kind, dtype)
    before = len(factorizations)
    assert_close(wrap(solve)(jnp.asarray(b)), reference(b))
    assert_close(wrap(jax.vmap(solve))(jnp.stack([b, 2 * b]))[1], 2 * reference(b))
    check_grads(wrap(lambda b: solve(jnp.asarray(b))), (b,), order=2)
    assert len(factorizations) == before == (2 if kind == "batch" else 1)


def test_implicit_steps_under_scan(factorizations):
    a, start = normal(20, 20) + 9 * np.eye(20), normal(20)
    solver = tcsolve.factorize(a, precision="fp16")

    def loss(step, u):
        return (lax.scan(lambda u, _: (step(jnp.tanh(u)), None), u, length=3)[0] ** 2).sum()

    compiled = jax.jit(jax.grad(partial(loss, solver.solve)))
    assert_close(compiled(start), jax.grad(partial(loss, partial(jnp.linalg.solve, a)))(start))
    assert len(factorizations) == 1
    solver.update(2 * a)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="the solver was updated"):
        compiled(start).block_until_ready()


def test_other_calls_refuse_to_be_traced():
    a, b = matrices(3, 3), sides(3)
    solver = tcsolve.factorize(a)
    calls = [solver.solve_with_report, lambda b: tcsolve.factorize(a * b)]
    calls += [partial(f, a) for f in (tcsolve.lstsq, tcsolve.lstsq_with_report, tcsolve.solve_with_report)]
    for call in calls:
        for transform in (jax.jit, jax.grad):
            with pytest.raises(ValueError, match=r"being traced.*Only tcsolve\.solve"):
                transform(call)(b)


def test_a_concrete_array_comes_back_on_its_device(place, device):
    matrix, side = normal(30, 30, dtype="f"), normal(30, dtype="f")
    a, b = jax.device_put((matrix, side), place)
    x, report = tcsolve.solve_with_report(a, b, precision="fp16")
    assert isinstance(x, jax.Array)
    assert (x.devices(), report.device) == ({place}, device)
    assert_contract(matrix, np.asarray(x), side)


def test_no_concrete_answer_is_narrowed_silently():
    jax.config.update("jax_enable_x64", False)
    a, b = jnp.array([[2.0, 1], [1, 3], [0, 0]]), np.array([4.0, 7, 0])
    for function, rows in ((tcsolve.solve, 2), (tcsolve.lstsq, 3)):
        with pytest.warns(LinAlgWarning, match="float64.*float32.*jax_enable_x64") as caught:
            function(a[:rows], b[:rows])
        assert [warning.filename for warning in caught] == [__file__]
    narrow = a[:2].astype("bfloat16"), jnp.asarray(b[:2], "bfloat16")
    assert tcsolve.solve(*narrow).tolist() == pytest.approx([1, 2])
