"""PyTorch: its own checkers, its transforms against `torch.linalg.solve`, and the life of the factors."""

import pickle
import subprocess
import sys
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
from tcsolve.matrix.inputs.validation import unwrap

torch = require("torch")
torch.cuda.is_available()  # it remembers the answer, so it has to look before any test hides the GPU
func, forward_ad = torch.func, torch.autograd.forward_ad
pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.filterwarnings("ignore:`torch.jit."),  # deprecated, but its forward mode uses it
]


def leaf(array, device="cpu"):
    return torch.tensor(array, device=device, requires_grad=True)


def assert_same(found, expected, tolerance=1e-11):
    if isinstance(expected, tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, tolerance)
    else:
        assert_close(found.numpy(force=True), expected.numpy(force=True), tolerance)


def check(function, *inputs, order=2, thorough=False):
    """Compare with differences: reverse and forward, and for the second order both over reverse."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        both = {"fast_mode": not thorough, "check_batched_grad": True, "check_undefined_grad": thorough}
        forward = {"check_forward_ad": True, "check_batched_forward_grad": True}
        assert torch.autograd.gradcheck(function, inputs, **forward, **both)
        if order == 2:
            assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **both)


def loss(solve, a, b):
    return (abs(solve(a, b)) ** 3).sum()


def gradients(solve, a, b):
    return torch.autograd.grad(loss(solve, a, b), (a, b))


@pytest.mark.parametrize("structure", STRUCTURES, ids=label)
@pytest.mark.parametrize(("dtype", "transposed", "order"), [(float, True, 1), (complex, False, 2)])
def test_the_checkers_pass_for_every_structure(structure, dtype, transposed, order):
    a, b = matrices(2, 3, 3, dtype=dtype), sides(2, 3, 2, dtype=dtype)
    solve = partial(tcsolve.solve, transposed=transposed, **structure)
    assert_close(solve(leaf(a), leaf(b)).detach(), solve(a, b))
    check(solve, leaf(a), leaf(b), order=order)


@pytest.mark.parametrize("options", [{}, {"precision": "fp16", "assume_a": "pos"}], ids=label)
def test_the_checkers_pass_entry_by_entry_and_on_the_ladder(options):
    a, b = leaf(matrices(2, 2, dtype=complex)), leaf(sides(2, dtype=complex))
    check(
        partial(tcsolve.solve, transposed=True, **options),
        a,
        b,
        order=1 if options else 2,
        thorough=not options,
    )


@pytest.mark.parametrize(("a_shape", "b_shape"), SHAPES)
def test_shapes_follow_scipy(a_shape, b_shape):
    a, b = matrices(*a_shape), sides(*b_shape)
    assert_close(tcsolve.solve(leaf(a), leaf(b)).detach(), tcsolve.solve(a, b))
    check(tcsolve.solve, leaf(a), leaf(b), order=1)


@pytest.mark.parametrize(("a_shape", "b_shape"), EMPTY_SHAPES)
def test_an_empty_system_has_zero_gradients(a_shape, b_shape):
    a, b = matrices(*a_shape), sides(*b_shape)
    assert tcsolve.solve(leaf(a), leaf(b)).shape == tcsolve.solve(a, b).shape
    assert_same(gradients(tcsolve.solve, leaf(a), leaf(b)), (0 * leaf(a), 0 * leaf(b)))


@pytest.mark.parametrize(("a_dtype", "b_dtype"), [(float, complex), (complex, float)])
@pytest.mark.parametrize("options", [{"assume_a": "her"}, {"precision": "fp32"}], ids=label)
def test_real_beside_complex(a_dtype, b_dtype, options):
    a, b = leaf(matrices(3, 3, dtype=a_dtype)), leaf(sides(3, dtype=b_dtype))
    check(partial(tcsolve.solve, **options), a, b, order=1)


@pytest.mark.parametrize(
    ("a_dtype", "b_dtype", "x_dtype"),
    [
        (torch.float32, torch.float32, torch.float32),
        (torch.float32, torch.float64, torch.float64),
        (torch.bfloat16, torch.float16, torch.float32),
        (torch.float32, torch.complex64, torch.complex64),
    ],
)
def test_a_gradient_has_the_type_of_its_array(a_dtype, b_dtype, x_dtype):
    a, b = leaf(matrices(4, 4)).to(a_dtype), leaf(sides(4)).to(b_dtype)
    assert tcsolve.solve(a, b).dtype == x_dtype
    expected = gradients(lambda a, b: torch.linalg.solve(a.to(x_dtype), b.to(x_dtype)), a, b)
    for found, wanted in zip(gradients(tcsolve.solve, a, b), expected, strict=True):
        assert found.dtype == wanted.dtype
        assert (found - wanted).abs().max() <= 100 * torch.finfo(found.dtype).eps * wanted.abs().max()


@pytest.mark.parametrize("kind", [np.array, list, torch.tensor, lambda v: np.array(v[::-1], ">f8")[::-1]])
def test_the_other_array_may_be_of_any_kind(kind):
    a, b = [[4, 1], [2, 5]], [1, 2]
    check(lambda b: tcsolve.solve(kind(a), b), leaf(np.array(b, float)), order=1)
    check(lambda a: tcsolve.solve(a, kind(b)), leaf(np.array(a, float)), order=1)


@pytest.mark.parametrize("shape", [(3, 3), (2, 3, 3), (0, 3, 3)])
@pytest.mark.parametrize("is_training", [False, True])
def test_one_tensor_makes_x_a_tensor(shape, is_training):
    a, b = matrices(*shape), sides(3)
    with torch.set_grad_enabled(is_training):
        answers = [tcsolve.solve(a, leaf(b)), tcsolve.solve(leaf(a), b)]
    answers += [f(a, torch.tensor(b))[0] for f in (tcsolve.solve_with_report, tcsolve.lstsq)]
    for x in answers:
        assert type(x) is torch.Tensor
        assert_close(x.detach(), np.linalg.solve(a, b))


@pytest.mark.parametrize(
    "shape", [np.diag, np.triu, lambda a: a + a.T], ids=["diagonal", "upper", "symmetric"]
)
@pytest.mark.parametrize("options", [{}, {"precision": "fp32"}], ids=label)
def test_detected_structure_has_a_full_gradient(shape, options):
    a = matrices(4, 4)
    a, b = leaf(shape(a.diagonal() if shape is np.diag else a)), leaf(sides(4))
    assert_same(gradients(partial(tcsolve.solve, **options), a, b), gradients(torch.linalg.solve, a, b))


def test_what_is_not_read_may_be_nan():
    a = leaf(np.where(np.tri(3), matrices(3, 3), np.nan))
    solve = partial(tcsolve.solve, assume_a="sym", lower=True)
    gradient = gradients(partial(solve, check_finite=False), a, leaf(sides(3)))[0]
    assert_same(gradient, gradients(solve, a.nan_to_num(), leaf(sides(3)))[0].tril())
    with pytest.raises(ValueError, match="a does"):
        solve(a, sides(3))


BOTH = 0, 1
TRANSFORMS = {
    "grad": lambda f: func.grad(f, BOTH),
    "jvp": lambda f: lambda a, b: func.jvp(f, (a, b), (a.cos(), b.cos())),
    "hessian": lambda f: func.hessian(f, BOTH),
    "rev-rev": lambda f: func.jacrev(func.jacrev(f, BOTH), BOTH),
    "rev-fwd": lambda f: func.jacrev(func.jacfwd(f, BOTH), BOTH),
    "fwd-fwd": lambda f: func.jacfwd(func.jacfwd(f, BOTH), BOTH),
    "third": lambda f: func.jacfwd(func.jacfwd(func.jacrev(f, 1))),
    "vmap-a": lambda f: lambda a, b: func.vmap(f, (2, None))(torch.stack([a, a.T], 2), b),
    "vmap-grad-b": lambda f: lambda a, b: func.vmap(func.grad(f), (None, 1))(a, torch.stack([b, b**2], 1)),
    "grad-vmap": lambda f: func.grad(
        lambda a, b: func.vmap(f)(torch.stack([a, a.T]), (a * b)[:2]).sum(), BOTH
    ),
    "vmap-vmap-hessian": lambda f: (
        lambda a, b: func.vmap(func.vmap(func.hessian(f), (0, None)), (None, 0))(torch.stack([a, a.T]), a * b)
    ),
    "vectorized": lambda f: lambda a, b: torch.autograd.functional.hessian(f, (a, b), vectorize=True),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_agree_with_torch_and_factor_once(name, factorizations):
    a, b = torch.tensor(matrices(3, 3)), torch.tensor(sides(3))
    found = TRANSFORMS[name](partial(loss, tcsolve.solve))(a, b)
    # A batch of small matrices is factored for each solve, and the transforms add no more than those.
    assert len(factorizations) == {"grad-vmap": 2, "vmap-vmap-hessian": 4}.get(name, 1)
    assert_same(found, TRANSFORMS[name](partial(loss, lambda a, b: torch.linalg.inv(a) @ b))(a, b))


def test_a_vectorized_jacobian_can_be_differentiated():
    def differentiate(solve):
        a, b = leaf(matrices(3, 3)), leaf(sides(3))
        jacobian = torch.autograd.functional.jacobian(solve, (a, b), create_graph=True, vectorize=True)
        return torch.autograd.grad(sum((each**2).sum() for each in jacobian), (a, b))

    assert_same(differentiate(tcsolve.solve), differentiate(torch.linalg.solve))


@pytest.mark.parametrize(("shape", "options"), ROUTES, ids=label)
def test_a_derivative_factors_only_small_batches_again(shape, options, device, factorizations):
    if device != "cpu" and not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")

    def differentiate(solve):
        a, b = leaf(matrices(*shape), device), leaf(sides(*shape[:-1], 1), device)
        with forward_ad.dual_level():
            x, dx = forward_ad.unpack_dual(solve(forward_ad.make_dual(a, a.detach().cos()), b))
        first = torch.autograd.grad((x**3).sum(), (a, b), create_graph=True)
        return dx, first, torch.autograd.grad((first[0] ** 2).sum() + dx.sum(), (a, b))

    found = differentiate(partial(tcsolve.solve, **options))
    assert len(factorizations) == count_factorizations(shape, options, device != "cpu", solves=6)
    assert found[0].device == found[1][0].device == torch.device(device)
    assert_same(found, differentiate(lambda a, b: torch.linalg.inv(a) @ b))


def test_factors_are_freed_with_the_saved_tensors(alive):
    a, b = leaf(matrices(3, 3)), leaf(sides(3))
    value = loss(tcsolve.solve, a, b)
    value.backward(retain_graph=True)
    assert alive() == 1
    value.backward()
    assert alive() == 0
    assert_same(a.grad, 2 * gradients(torch.linalg.solve, a, b)[0])
    loss(tcsolve.solve, a, b)
    func.hessian(partial(loss, tcsolve.solve))(a.detach(), b.detach())
    assert alive() == 0


def test_checkpoints_and_copied_saves_hold_no_factors(alive, factorizations):
    from torch.utils.checkpoint import checkpoint

    a, b = leaf(matrices(3, 3)), leaf(sides(3))
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved):
        copied = loss(tcsolve.solve, a, b)
    recomputed = checkpoint(loss, tcsolve.solve, a, b, use_reentrant=False)
    assert alive() == 0
    for value in (copied, recomputed):
        assert_same(torch.autograd.grad(value, (a, b)), gradients(torch.linalg.solve, a, b))
    assert len(factorizations) == 4


@pytest.mark.parametrize("options", [{}, {"precision": "fp32"}], ids=label)
def test_a_change_of_a_is_noticed_or_harmless(options):
    a, b, array = leaf(matrices(3, 3)), leaf(sides(3)), matrices(3, 3)
    expected = gradients(torch.linalg.solve, a, b)
    solve = partial(tcsolve.solve, **options)
    unseen, of_array, seen = loss(solve, a, b), loss(solve, array, b), loss(solve, a, b)
    a.data *= 2
    array *= 2
    assert_same(torch.autograd.grad(unseen, (a, b)), expected)
    assert_same(torch.autograd.grad(of_array, b)[0], expected[1])
    a.detach().mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        seen.backward()


def test_autocast_rounds_no_derivative():
    a, b = leaf(matrices(5, 5, dtype="f")), leaf(sides(5, dtype="f"))

    def differentiate():
        return gradients(tcsolve.solve, a, b), func.jvp(tcsolve.solve, (a, b), (a.cos(), b))

    expected = differentiate()
    with torch.autocast("cpu"):
        assert_same(differentiate(), expected, 1e-6)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler looks at it
def test_compile_leaves_the_solve_as_it_is():
    a, b = leaf(matrices(3, 3)), leaf(sides(3))
    compiled = torch.compile(lambda a, b: 2 * tcsolve.solve(a.T / 2, b), backend="eager")
    for matrix in (a, a**2):
        expected = gradients(lambda a, b: 4 * torch.linalg.solve(a.T, b), matrix, b)
        assert_same(gradients(compiled, matrix, b), expected)
        assert_same(compiled(matrix.detach(), b.detach()), 4 * torch.linalg.solve(matrix.T, b))


def updated(a, b):
    with tcsolve.factorize(2 * a) as solver:
        solver.update(a)
        return solver.solve(b)


ENTRY_POINTS = {
    "solve": tcsolve.solve,
    "options": lambda a, b: tcsolve.solve(a, b, precision="fp16"),
    "report": lambda a, b: tcsolve.solve_with_report(a, b)[0],
    "lstsq": lambda a, b: tcsolve.lstsq(a, b)[0],
    "lstsq-report": lambda a, b: tcsolve.lstsq_with_report(a, b)[0],
    "lu": lambda a, b: tcsolve.lu_solve(tcsolve.lu_factor(a), b, trans=1),
    "cho": lambda a, b: tcsolve.cho_solve(tcsolve.cho_factor(a), b),
    "slogdet": lambda a, b: b * tcsolve.lu_factor(a).slogdet()[1] * tcsolve.factorize(a).slogdet()[1],
    "update": updated,
    "solver-report": lambda a, b: tcsolve.factorize(a).solve_with_report(b)[0],
    "gallery": lambda a, b: b * tcsolve.gallery.spectrum(3, "geometric", 10)[0, 0].item(),
}


@pytest.mark.filterwarnings("ignore:Guards may run slower")  # on Python 3.13.0
@pytest.mark.parametrize("kind", [torch.tensor, np.array], ids=["tensors", "arrays"])
def test_every_entry_point_breaks_a_compiled_graph(kind):
    a, b = kind(matrices(3, 3)), kind(sides(3))
    for name, call in ENTRY_POINTS.items():
        with require("torch._dynamo").config.patch(fail_on_recompile_limit_hit=True):
            found, expected = torch.compile(call, backend="eager")(a, b), call(a, b)
        assert type(found) is type(expected), name
        assert_close(found, expected)


def test_a_first_call_may_be_compiled_and_pytorch_imported_last():
    code = """if True:
        import tcsolve
        solver = tcsolve.factorize([[2.0, 0], [1, 1]])
        import torch
        print(*torch.compile(lambda b: 2 * solver.solve(b.numpy() + 1), backend="eager")(torch.ones(2)))
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=600)
    assert result.stdout.split() == ["2.0", "2.0"], result.stderr


def test_a_graph_break_leaves_warnings_at_the_caller_and_functions_picklable():
    a, b = torch.tensor(np.diag([1, 1e-18])), torch.tensor(sides(2))
    with pytest.warns(LinAlgWarning, match="ill-conditioned") as caught:
        torch.compile(lambda: 2 * tcsolve.solve(a, b), backend="eager")()
    assert [each.filename for each in caught if issubclass(each.category, LinAlgWarning)] == [__file__]
    assert pickle.loads(pickle.dumps(tcsolve.solve)) is tcsolve.solve


def test_errors_and_warnings_are_those_of_a_plain_solve():
    b = leaf(sides(2))
    with pytest.raises(tcsolve.SingularMatrixError):
        tcsolve.solve(leaf(np.ones((2, 2))), b)
    with pytest.warns(LinAlgWarning, match="ill-conditioned"):
        tcsolve.solve(leaf(np.diag([1, 1e-18])), b)
    for a, words in [(np.ones((2, 3)), "square"), (np.eye(3), "3 rows"), (torch.eye(2).to_sparse(), "dense")]:
        with pytest.raises(ValueError, match=words):
            tcsolve.solve(a, b)
    with pytest.raises(TypeError, match="unknown option"):
        tcsolve.solve(np.eye(2), b, presicion="fp16")
    assert torch.autograd.grad(tcsolve.solve(np.eye(2), b), b, b / 0)[0].isnan().all()


def test_the_manuals_example():
    example = run_example("torch")
    inverse = torch.linalg.inv(example["a"])
    assert_same(example["hessian"], 2 * inverse.T @ inverse)


def test_a_recorded_graph_is_refused():
    from torch.fx.experimental.proxy_tensor import make_fx

    a, b = torch.tensor(matrices(3, 3)), torch.tensor(sides(3))
    with pytest.raises(ValueError, match="cannot be recorded"):
        func.linearize(tcsolve.solve, a, b)
    record = getattr(torch.jit, "trace", lambda f, b: make_fx(f)(b))  # the former is gone in PyTorch 2.16
    with pytest.raises(ValueError, match="cannot be recorded"):
        record(lambda b: tcsolve.solve(a, b), b)
    with pytest.raises(ValueError, match="being traced"):
        record(lambda b: tcsolve.lstsq(a, b)[0], b)
    with pytest.raises(RuntimeError, match="Functionalize"):
        func.functionalize(tcsolve.solve)(a, b)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("kind", KEPT)
def test_kept_factors_pass_the_checkers(kind, dtype, factorizations):
    solve, reference, b = keep(kind, dtype)
    before = len(factorizations)
    assert_close(solve(leaf(b)).detach().resolve_conj(), reference(b))
    assert_close(solve(torch.tensor(b)), reference(b))
    assert_close(func.vmap(solve)(torch.tensor(np.stack([b, 2 * b])))[1].resolve_conj(), 2 * reference(b))
    batched = {"check_batched_grad": True, "check_forward_ad": True, "check_batched_forward_grad": True}
    assert torch.autograd.gradcheck(solve, leaf(b), **batched)
    assert torch.autograd.gradgradcheck(solve, leaf(b), check_fwd_over_rev=True)
    assert len(factorizations) == before == (2 if kind == "batch" else 1)


def test_an_implicit_step_in_a_training_loop(device, factorizations):
    if device != "cpu" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    a = torch.tensor(normal(20, 20) + 9 * np.eye(20), device=device)
    solver, start = tcsolve.factorize(a, precision="fp16"), leaf(normal(20).astype("f"))
    gradients = []
    for step in solver.solve, lambda u: torch.linalg.solve(a, u.to(a)):
        u = start
        for _ in range(3):
            u = step(u.tanh())
        gradients += torch.autograd.grad(u.square().sum(), start)
    assert torch.allclose(*gradients, rtol=1e-5, atol=0) and len(factorizations) == 1


def test_no_gradient_comes_from_another_matrix():
    solver, b = tcsolve.factorize(2 * np.eye(3)), leaf(np.ones(3))
    x = solver.solve(b, x0=b)
    assert torch.autograd.grad(x, b, torch.tensor([np.inf, 0, 0]), retain_graph=True)[0].isnan().all()
    solver.update(4 * np.eye(3))
    with pytest.raises(ValueError, match="the solver was updated"):
        x.sum().backward()
    solver.solve(b).sum().backward()
    assert b.grad.tolist() == [0.25] * 3


def test_other_calls_refuse_to_lose_a_derivative():
    a, b = torch.tensor(matrices(3, 3)), torch.tensor(sides(3))
    solver = tcsolve.factorize(a)
    calls = [solver.solve_with_report, lambda b: tcsolve.factorize(b.diag())]
    calls += [partial(f, a) for f in (tcsolve.lstsq, tcsolve.lstsq_with_report, tcsolve.solve_with_report)]
    for call in calls:
        with pytest.raises(ValueError, match=r"needs gradients.*Only tcsolve\.solve.*detach"):
            call(b.clone().requires_grad_())
        with forward_ad.dual_level(), pytest.raises(ValueError, match="carries a tangent"):
            call(forward_ad.make_dual(b, b))
        with pytest.raises(ValueError, match="being traced"):
            func.vmap(call)(a)


def test_a_plain_tensor_comes_in_without_a_copy_and_goes_back(device):
    if device != "cpu" and not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    matrix, side = normal(30, 30, dtype=complex), normal(30)
    a, b = torch.from_numpy(matrix).to(device), torch.from_numpy(side).to(device)
    shared = unwrap(a, "a")[0]
    assert (shared.ctypes.data if device == "cpu" else shared.data.ptr) == a.data_ptr()
    x, report = tcsolve.solve_with_report(a.mH, b, precision="fp16")
    assert (type(x), x.device, report.device) == (torch.Tensor, a.device, device)
    assert_contract(matrix.conj().T, x.cpu().numpy(), side)
    assert all(v.device == a.device for v in tcsolve.lstsq(a[:, :4], b)[:2])
    with pytest.raises(ValueError, match="to_dense"):
        tcsolve.solve(a.to_sparse(), b)


def test_without_a_derivative_the_solve_is_the_plain_one():
    a, b = matrices(3, 3, dtype="f"), sides(3, dtype="f")
    with torch.no_grad():
        assert np.array_equal(tcsolve.solve(leaf(a), leaf(b)), tcsolve.solve(a, b))
    narrow = torch.tensor([[2.0, 1], [1, 3]]).bfloat16(), torch.tensor([4.0, 7]).bfloat16()
    assert tcsolve.solve(*narrow).tolist() == pytest.approx([1, 2])


def test_forward_mode_takes_a_conjugated_view():
    a, b, tangent = (torch.tensor(normal(*shape, dtype=complex)) for shape in [(4, 4), (4,), (4, 4)])
    ours, theirs = (
        torch.func.jvp(lambda a, solve=solve: solve(a, b.conj()), (a.conj(),), (tangent,))[1]
        for solve in (tcsolve.solve, torch.linalg.solve)
    )
    assert torch.allclose(ours, theirs)


@pytest.mark.parametrize("shape", [(4, 4), (2, 4, 4)])
@pytest.mark.parametrize("options", [{}, {"precision": "fp32"}])
def test_pickled_factors_still_return_tensors(shape, options):
    factors = tcsolve.lu_factor(torch.tensor(normal(*shape)), **options)
    x, y = (tcsolve.lu_solve(each, np.ones(4)) for each in (factors, pickle.loads(pickle.dumps(factors))))
    assert torch.equal(x, y)
