"""`solve`, and a solver's, as `torch.autograd.Function`s whose derivatives are calls of themselves."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch.autograd import forward_ad

from tcsolve.arrays import DType
from tcsolve.gradients import rules, stacking, tickets
from tcsolve.gradients.arguments import Arguments
from tcsolve.gradients.factors import KeptSystems, solve_and_keep
from tcsolve.gradients.graph_breaks import uncompiled
from tcsolve.gradients.inverse import Inverse
from tcsolve.matrix.inputs.interop import framework_of, is_recording, require_dense
from tcsolve.matrix.inputs.rhs import Trans
from tcsolve.matrix.inputs.validation import result_dtype, unwrap


def solve(a: Any, b: Any, arguments: Arguments, transposed: bool) -> Any:
    _refuse_recording()
    home = (a if torch.is_tensor(a) else b).device
    a, b, unstack = stacking.stack(torch, *_to_tensors(a, b))
    # The ticket's storage owns the factors, so they are freed with the other saved tensors.
    ticket = tickets.issue()
    tickets.keep_with(ticket, ticket)
    return unstack(_Solve.apply(a, b, torch.from_numpy(ticket), arguments, transposed, False)).to(home)


def apply(inverse: Inverse, b: Any, trans: Trans) -> Any:
    _refuse_recording()
    b = _accept(b, "b")
    b = _convert(b, result_dtype(inverse.dtype, _numpy_dtype(b)))
    if framework_of(inverse.restore) is torch:  # x is where the matrix was
        b = b.to(inverse.restore(np.zeros(1)).device)
    return inverse.express(torch, _Apply.apply, b, trans)


def _refuse_recording() -> None:
    if is_recording():
        raise ValueError(
            "tcsolve.solve cannot be recorded in a graph, as torch.jit.trace, torch.export, make_fx and "
            "torch.func.linearize do: use torch.func.jvp or torch.compile, or torch.linalg.solve"
        )


def _to_tensors(a: Any, b: Any) -> tuple[Any, Any]:
    """Return both on the device of a, or on that of b if a is a host array of another kind."""
    matrix, sides = _accept(a, "a"), _accept(b, "b")
    a_dtype, b_dtype = stacking.choose_dtypes(_numpy_dtype(matrix), _numpy_dtype(sides))
    matrix, sides = _convert(matrix, a_dtype), _convert(sides, b_dtype)
    device = sides.device if matrix.is_cpu and not torch.is_tensor(a) else matrix.device
    return matrix.to(device), sides.to(device)


def _accept(value: Any, name: str) -> Any:
    if not torch.is_tensor(value):
        return unwrap(value, name)[0]
    require_dense(value, name)
    return value.resolve_conj()  # PyTorch's forward mode fails to reshape a conjugated view


def _numpy_dtype(value: Any) -> DType:
    if not torch.is_tensor(value):
        return cast(DType, value.dtype)
    if value.is_complex():
        return np.dtype(f"c{max(8, value.dtype.itemsize)}")
    if value.is_floating_point():
        return np.dtype(f"f{max(4, value.dtype.itemsize)}")
    return np.dtype(str(value.dtype).removeprefix("torch."))


def _convert(value: Any, dtype: DType) -> Any:
    if torch.is_tensor(value):
        return value.to(getattr(torch, dtype.name))
    return torch.from_dlpack(value.astype(dtype, order="C"))


class _Solve(torch.autograd.Function):
    """x = A⁻¹ b or A⁻ᵀ b for stacked a and b. A derivative finds the factors by the ticket."""

    @staticmethod
    def forward(
        a: Any, b: Any, ticket: Any, arguments: Arguments, transposed: bool, is_derivative: bool
    ) -> Any:
        (matrix, restore), sides = unwrap(a.detach(), "a"), unwrap(b.detach(), "b")[0]
        slot = tickets.find_owned(ticket.numpy(force=True))
        if not is_derivative:
            x, slot.factors = solve_and_keep(matrix, sides, arguments, transposed)
        elif sides.size:
            slot.factors = slot.factors or KeptSystems(matrix, sides, arguments)
            x = slot.factors.solve_for_derivative(sides, transposed)
        else:
            return torch.empty_like(b)
        return restore(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], x: Any) -> None:
        a, _, ticket, ctx.arguments, ctx.transposed, _ = inputs
        ctx.save_for_backward(a, ticket, x if ctx.needs_input_grad[0] else None)
        ctx.save_for_forward(a, ticket, x)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        a, ticket, x = ctx.saved_tensors
        of_a = of_b = None
        if gradient is not None:
            of_b = rules.gradient_of_b(
                partial(_solve_again, a, ticket, ctx.arguments), ctx.transposed, gradient
            )
        if gradient is not None and ctx.needs_input_grad[0]:
            with _in_full_precision(a):
                of_a = rules.gradient_of_a(torch, ctx.arguments.structure.part, ctx.transposed, x, of_b)
            of_a = of_a if a.is_complex() else of_a.real
        return of_a, of_b, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, da: Any, db: Any, *_: None) -> Any:
        a, ticket, x = ctx.saved_tensors
        # PyTorch turns forward mode off here, so that an enclosing jvp would take dx for a constant.
        with forward_ad._set_fwd_grad_enabled(True), _in_full_precision(a):
            again = partial(_solve_again, forward_ad.unpack_dual(a).primal, ticket, ctx.arguments)
            da = None if da is None else da.to(x.dtype)
            return rules.tangent(torch, again, ctx.arguments.structure.part, ctx.transposed, x, da, db)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], a: Any, b: Any, *rest: Any) -> tuple[Any, int]:
        a, b, unstack = stacking.stack_mapped(torch, a, b, *axes[:2])
        return unstack(_Solve.apply(a, b, *rest)), 0


class _Apply(torch.autograd.Function):
    """x = A⁻¹ b or A⁻ᵀ b for a fixed A."""

    @staticmethod
    def forward(b: Any, inverse: Inverse, transposed: bool, is_derivative: bool) -> Any:
        sides, restore = unwrap(b.detach(), "b")
        return restore(inverse.apply(sides, transposed, is_derivative))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], x: Any) -> None:
        _, ctx.inverse, ctx.transposed, _ = inputs

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        return (
            rules.gradient_of_b(partial(_apply_again, ctx.inverse), ctx.transposed, gradient),
            None,
            None,
            None,
        )

    @staticmethod
    def jvp(ctx: Any, db: Any, *_: None) -> Any:
        with forward_ad._set_fwd_grad_enabled(True):
            return _apply_again(ctx.inverse, db, ctx.transposed)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], b: Any, *rest: Any) -> tuple[Any, int]:
        b, unstack = stacking.stack_as_columns(torch, b, axes[0])
        return unstack(_Apply.apply(b, *rest)), 0


def _in_full_precision(tensor: Any) -> AbstractContextManager[object]:
    context: AbstractContextManager[object] = torch.autocast(tensor.device.type, enabled=False)
    return context


def _solve_again(a: Any, ticket: Any, arguments: Arguments, b: Any, transposed: bool) -> Any:
    return _call_again(lambda side: _Solve.apply(a, side, ticket, arguments, transposed, True), b)


def _apply_again(inverse: Inverse, b: Any, transposed: bool) -> Any:
    return _call_again(lambda side: _Apply.apply(side, inverse, transposed, True), b)


@uncompiled
def _call_again(function: Callable[[Any], Any], b: Any) -> Any:
    _refuse_recording()
    if not torch._C._functorch.is_legacy_batchedtensor(b):
        return function(b)
    # The older vmap behind `is_grads_batched` and `vectorize` knows no Function, but loops over an operator.
    key = id(b)
    _looped[key] = partial(_call_again, function)
    try:
        return torch.ops.tcsolve.solve_each(b, key)
    finally:
        del _looped[key]


_looped: dict[int, Callable[[Any], Any]] = {}
_operators = torch.library.Library("tcsolve", "FRAGMENT")
_operators.define("solve_each(Tensor b, int key) -> Tensor")
_operators.impl("solve_each", lambda b, key: _looped[key](b), "CompositeImplicitAutograd")
