"""`solve` as two JAX primitives: one factors and solves, and one solves again for each derivative.

A third applies the inverse that a solver keeps.
All are linear in b, so JAX finds reverse mode by transposing the tangent's rule.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from tcsolve.arrays import Array, DType
from tcsolve.device import device_of, is_cupy, to_host
from tcsolve.errors import LinAlgWarning, warn_caller
from tcsolve.gradients import buffers, rules, stacking, tickets
from tcsolve.gradients.arguments import Arguments
from tcsolve.gradients.factors import KeptSystems, solve_and_keep
from tcsolve.gradients.inverse import Inverse
from tcsolve.matrix.inputs.rhs import Trans
from tcsolve.matrix.inputs.validation import unwrap

# a, b → x, ticket. The factors are kept for `uses` derivatives.
_first = Primitive("tcsolve_solve")
_first.multiple_results = True
# a, b, ticket → x. It is one of those uses if it `counts`.
_again = Primitive("tcsolve_solve_again")
# b → x, for a fixed `inverse`
_fixed = Primitive("tcsolve_apply_inverse")


def solve(a: Any, b: Any, arguments: Arguments, transposed: bool) -> Any:
    arguments.forgive_if_unchecked()  # JAX also runs branches that are not taken
    a, b, unstack = stacking.stack(jnp, *_vary_alike(*_to_arrays(a, b)))
    return unstack(_first.bind(a, b, arguments=arguments, transposed=transposed, uses=0)[0])


def apply(inverse: Inverse, b: Any, trans: Trans) -> Any:
    def bind(columns: Any, inverse: Inverse, transposed: bool, is_derivative: bool) -> Any:
        return _fixed.bind(columns, inverse=inverse, transposed=transposed, is_derivative=is_derivative)

    return inverse.express(jnp, bind, _convert(b, _choose_dtypes(inverse, b)[1]), trans)


def _to_arrays(a: Any, b: Any) -> tuple[Any, Any]:
    a = a if isinstance(a, jax.Array) else unwrap(a, "a")[0]
    b = b if isinstance(b, jax.Array) else unwrap(b, "b")[0]
    a_dtype, b_dtype = _choose_dtypes(a, b)
    return _convert(a, a_dtype), _convert(b, b_dtype)


def _choose_dtypes(a: Any, b: Any) -> tuple[DType, DType]:
    wanted = stacking.choose_dtypes(_numpy_dtype(a), _numpy_dtype(b))
    a_dtype, b_dtype = map(jax.dtypes.canonicalize_dtype, wanted)
    if b_dtype != wanted[1]:
        text = f"The answer should be {wanted[1]}, and JAX has rounded the system to {b_dtype}"
        warn_caller(LinAlgWarning(f"{text}: set jax_enable_x64, or pass float32 arrays alone."))
    return a_dtype, b_dtype


def _vary_alike(a: Any, b: Any) -> list[Any]:
    """Inside `shard_map`, an array that the devices share needs the sum of their gradients."""
    varying = [jax.typeof(value).manual_axis_type.varying for value in (a, b)]
    missing = varying[1] - varying[0], varying[0] - varying[1]
    return [
        jax.lax.pcast(value, tuple(axes), to="varying") if axes else value
        for value, axes in zip((a, b), missing, strict=True)
    ]


def _numpy_dtype(value: Any) -> DType:
    is_narrow = jnp.issubdtype(value.dtype, jnp.floating) and value.dtype.itemsize < 4
    return np.dtype(np.float32 if is_narrow else value.dtype)


def _convert(value: Any, dtype: DType) -> Any:
    value = value.astype(dtype)  # which copies an array that is not JAX's, and so could change
    return jnp.from_dlpack(value) if is_cupy(value) else jnp.asarray(value)


# ---- The work, on NumPy or CuPy arrays


def _solve_first(
    a: Array, b: Array, *, arguments: Arguments, transposed: bool, uses: int
) -> tuple[Array, KeptSystems | None]:
    tickets.make_room()
    if not uses:
        with suppress(*arguments.forgiven):  # a plain solve stops at the first such matrix of a batch
            return arguments.solve_once(a, b, transposed), None
    x, factors = solve_and_keep(a, b, arguments, transposed)
    return x, factors if uses else None


def _solve_and_count(a: Array, b: Array, **parameters: Any) -> list[Array]:
    (x, factors), ticket = _solve_first(a, b, **parameters), tickets.issue()
    if factors:
        tickets.keep_for(parameters["uses"], ticket, factors)
    return [x, ticket]


def _solve_by_ticket(
    a: Array, b: Array, ticket: Array, *, arguments: Arguments, transposed: bool, counts: bool
) -> list[Array]:
    """A program can slice, reorder or store tickets, so one is honoured only for the very same matrix."""
    if not b.size:
        return [b]
    slot = tickets.find(to_host(ticket))
    factors = slot.factors
    if not (factors and factors.belong_to(a, arguments)):
        tickets.make_room()
        factors = KeptSystems(a, b, arguments)
        tickets.keep_for(0, to_host(ticket), factors)
    slot.uses -= counts
    return [factors.solve_for_derivative(b, transposed)]


# ---- Outside jit, where errors keep their types and a ticket owns its factors


def _first_at_once(a: Any, b: Any, **parameters: Any) -> list[Any]:
    (matrix, restore), sides = unwrap(jnp.asarray(a), "a"), unwrap(jnp.asarray(b), "b")[0]
    (x, factors), ticket = _solve_first(matrix, sides, **parameters), tickets.issue()
    owner = jnp.asarray(ticket)
    if factors:
        tickets.keep_with(owner, ticket, factors)
    return [restore(x), owner]


def _again_at_once(a: Any, b: Any, ticket: Any, **parameters: Any) -> Any:
    (matrix, restore), sides = unwrap(jnp.asarray(a), "a"), unwrap(jnp.asarray(b), "b")[0]
    return restore(_solve_by_ticket(matrix, sides, np.asarray(ticket), **parameters)[0]) if b.size else b


# ---- Under jit, as callbacks on XLA's own buffers


def _describe_ticket(b: Any) -> Any:
    whole = b.sharding.update(spec=jax.sharding.PartitionSpec())
    return b.update(shape=tickets.SHAPE, dtype=tickets.DTYPE, weak_type=False, sharding=whole)


def _lower(kernel: buffers.Kernel, context: Any, *operands: Any, **parameters: Any) -> Any:
    callback = buffer_callback(partial(buffers.run, partial(kernel, **parameters)), list(context.avals_out))
    return mlir.lower_fun(callback, multiple_results=True)(context, *operands)


def _prune_first(is_used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """Keep no factors for derivatives that have been optimized away, or that will be recomputed."""
    (equation,) = (each for each in rest if isinstance(each, JaxprEqn))  # the others vary with JAX's version
    if not any(is_used):
        return [False, False], None
    return [True, True], equation if is_used[1] else equation.replace(params=equation.params | {"uses": 0})


# ---- Derivatives

# Outside the caller's `enable_x64` block, JAX would transpose `jnp.matmul` and `jnp.real` in float32.
_XP = SimpleNamespace(
    matmul=partial(jax.lax.batch_matmul, precision="highest"),
    real=lambda a: (a + a.conj()) / complex(2) if jnp.iscomplexobj(a) else a,
    tril=jnp.tril,
    triu=jnp.triu,
)


def _tangent(a: Any, x: Any, ticket: Any, tangents: Sequence[Any], **parameters: Any) -> Any:
    da, db = (None if isinstance(each, ad.Zero) else each for each in tangents[:2])
    if da is None and db is None:
        return _zero(x)

    def again(b: Any, transposed: bool) -> Any:
        return _again.bind(a, b, ticket, **parameters | {"transposed": transposed})

    part = parameters["arguments"].structure.part
    da = None if da is None else da.astype(x.dtype)
    with jax.numpy_dtype_promotion("standard"):
        return rules.tangent(_XP, again, part, parameters["transposed"], x, da, db)


def _zero(value: Any) -> Any:
    return ad.Zero(jax.typeof(value).to_tangent_aval())


def _jvp_of_first(primals: Sequence[Any], tangents: Sequence[Any], *, uses: int, **parameters: Any) -> Any:
    x, ticket = _first.bind(*primals, uses=uses + 1, **parameters)
    return (x, ticket), (_tangent(primals[0], x, ticket, tangents, counts=True, **parameters), _zero(ticket))


def _jvp_of_again(primals: Sequence[Any], tangents: Sequence[Any], **parameters: Any) -> Any:
    """The tangent comes later than x, so it is the use that counts."""
    a, _, ticket = primals
    x = _again.bind(*primals, **parameters | {"counts": False})
    return x, _tangent(a, x, ticket, tangents, **parameters)


def _transpose_first(
    cotangents: Sequence[Any], a: Any, b: Any, *, transposed: bool, **parameters: Any
) -> Any:
    _require_linear(a)
    cotangent = ad.instantiate_zeros(cotangents[0])
    return None, _first.bind(a, cotangent, transposed=not transposed, **parameters)[0]


def _transpose_again(
    cotangent: Any, a: Any, b: Any, ticket: Any, *, transposed: bool, **parameters: Any
) -> Any:
    _require_linear(a)
    cotangent = ad.instantiate_zeros(cotangent)
    return None, _again.bind(a, cotangent, ticket, transposed=not transposed, **parameters), None


def _require_linear(a: Any) -> None:
    if ad.is_undefined_primal(a):
        raise ValueError("tcsolve.solve is linear in b alone, so it has no transpose in a: use jax.vjp")


# ---- vmap. All the matrices share one ticket.


def _map_first(operands: Sequence[Any], axes: Sequence[int | None], **parameters: Any) -> Any:
    a, b, unstack = stacking.stack_mapped(jnp, operands[0], operands[1], axes[0], axes[1])
    x, ticket = _first.bind(a, b, **parameters)
    return (unstack(x), ticket), (0, None)


def _map_again(operands: Sequence[Any], axes: Sequence[int | None], **parameters: Any) -> Any:
    a, b, ticket = operands
    if axes[2] is not None:  # any of them will do, since it is checked
        ticket = jnp.max(ticket, axes[2], initial=np.iinfo(tickets.DTYPE).min)
    if axes[0] is None and axes[1] is None:
        return _again.bind(a, b, ticket, **parameters), None
    a, b, unstack = stacking.stack_mapped(jnp, a, b, axes[0], axes[1])
    return unstack(_again.bind(a, b, ticket, **parameters)), 0


# ---- A solver's inverse


def _apply_inverse(b: Array, *, inverse: Inverse, transposed: bool, is_derivative: bool) -> list[Array]:
    x = inverse.apply(b, transposed, is_derivative)
    with (device := device_of(x)).active():
        return [device.to_dtype(x, b.dtype)]


def _apply_at_once(b: Any, **parameters: Any) -> Any:
    sides, restore = unwrap(jnp.asarray(b), "b")
    return restore(_apply_inverse(sides, **parameters)[0])


def _describe_x(b: Any, *, inverse: Inverse, transposed: bool, **_: Any) -> Any:
    return b.update(shape=inverse.lay_out(b.shape, transposed).x_shape, weak_type=False)


def _jvp_of_fixed(primals: Sequence[Any], tangents: Sequence[Any], **parameters: Any) -> Any:
    return _fixed.bind(*primals, **parameters), _fixed.bind(*tangents, **parameters | {"is_derivative": True})


def _transpose_fixed(cotangent: Any, b: Any, *, transposed: bool, **parameters: Any) -> Any:
    return [_fixed.bind(ad.instantiate_zeros(cotangent), transposed=not transposed, **parameters)]


def _map_fixed(operands: Sequence[Any], axes: Sequence[int | None], **parameters: Any) -> Any:
    b, unstack = stacking.stack_as_columns(jnp, operands[0], axes[0])
    return unstack(_fixed.bind(b, **parameters)), 0


def _register(primitive: Primitive, at_once: Any, kernel: Any, jvp: Any, transpose: Any, vmap: Any) -> None:
    """The call has settled the types. A rule can run after the caller's `enable_x64` block has ended."""

    def in_those_types(rule: Any) -> Any:
        def run(*operands: Any, **parameters: Any) -> Any:
            with jax.enable_x64(True):
                return rule(*operands, **parameters)

        return run

    primitive.def_impl(in_those_types(at_once))
    mlir.register_lowering(primitive, in_those_types(partial(_lower, kernel)))
    ad.primitive_jvps[primitive] = in_those_types(jvp)
    ad.primitive_transposes[primitive] = in_those_types(transpose)
    batching.primitive_batchers[primitive] = in_those_types(vmap)


_register(_first, _first_at_once, _solve_and_count, _jvp_of_first, _transpose_first, _map_first)
_register(_again, _again_at_once, _solve_by_ticket, _jvp_of_again, _transpose_again, _map_again)
_register(_fixed, _apply_at_once, _apply_inverse, _jvp_of_fixed, _transpose_fixed, _map_fixed)
_fixed.def_abstract_eval(_describe_x)
_first.def_abstract_eval(lambda a, b, **_: (b.update(weak_type=False), _describe_ticket(b)))
_again.def_abstract_eval(lambda a, b, ticket, **_: b.update(weak_type=False))
partial_eval.dce_rules[_first] = _prune_first
