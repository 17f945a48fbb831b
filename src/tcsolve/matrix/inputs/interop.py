"""Conversion between the arrays of other libraries and those of NumPy or CuPy, without a copy if possible.

A library is recognised by the type of its array. Attributes of the instance would mislead, because a table
of pandas or xarray has an attribute for each of its columns.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device import device_of, is_cupy, load_cupy, to_host
from tcsolve.errors import LinAlgWarning, warn_caller

Restore = Callable[[Array], Any]  # converts a result to the caller's type of array
_DLPACK_CUDA = 2, 13  # device memory and managed memory
FIRST_FOREIGN_TYPE = 256  # NumPy numbers the types that other packages add from here on
_TRACED = "is being traced"


def sample_of(restore: Restore) -> Any:
    """Return a small array that represents `restore` in a pickle, or None for NumPy and CuPy."""
    sample = restore(np.zeros(1, np.float32))
    return None if isinstance(sample, np.ndarray) or is_cupy(sample) else sample


def restore_like(sample: Any) -> Restore:
    """Invert `sample_of`. Without a sample, a result stays on the device that computed it."""
    return (lambda x: x) if sample is None else unwrap_foreign(sample, "a")[1]


def framework_of(restore: Restore) -> Any:
    """Return the module of the arrays that `restore` makes, if that is PyTorch's or JAX's."""
    return getattr(restore, "framework", None)


def is_instance(value: Any, module: str, name: str) -> bool:
    """Whether `value` is an instance of `module.name`. The test does not import the module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_of_framework(value: Any) -> bool:
    """Whether `value` is an array of PyTorch or JAX."""
    return is_instance(value, "torch", "Tensor") or is_instance(value, "jax", "Array")


def unwrap_foreign(value: Any, name: str) -> tuple[Array, Restore]:
    """Return any array-like as a NumPy or CuPy array, and the function that converts a result back."""
    kind = type(value)
    if is_cupy(value):
        return value, device_of(value).to_device
    if is_instance(value, "torch", "Tensor"):
        return _through_dlpack(_plain_tensor(value, name), sys.modules["torch"])
    if callable(value) and not hasattr(kind, "__array__"):  # a LinearOperator is callable too
        raise ValueError(
            f"{name} is a {kind.__name__}, and tcsolve needs the entries of an array. For an operator on n "
            f"unknowns they are np.column_stack([{name}(e) for e in np.eye(n)]); scipy.sparse.linalg.gmres "
            "and lsqr need only its products"
        )
    if hasattr(kind, "toarray") or hasattr(kind, "todense"):
        raise _sparse(name)
    if is_instance(value, "jax.core", "Tracer"):
        raise _untraceable(f"{name} is being traced", "make this call outside JAX's jit, grad and vmap")
    if is_instance(value, "jax", "Array") and value.dtype.num >= FIRST_FOREIGN_TYPE:
        value = value.astype(np.float32)  # NumPy's DLPack lacks bfloat16 and the 8-bit types
    if np.ma.isMaskedArray(value) and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries, whose values are unknown: pass {name}.filled(value)")
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return np.asarray(value), to_host
    if hasattr(value, "__array_namespace__"):
        return _through_dlpack(value, value.__array_namespace__())
    if hasattr(value, "__array__") and not hasattr(value, "__cuda_array_interface__"):
        return np.asarray(value), to_host  # Arrow offers DLPack, but not for every array
    return _through_dlpack(value, None)


def _sparse(name: str) -> ValueError:
    return ValueError(
        f"{name} is a sparse matrix, and tcsolve is a dense solver: make it dense (.toarray() in SciPy, "
        ".to_dense() in PyTorch), or use scipy.sparse.linalg.spsolve"
    )


def _untraceable(cause: str, remedy: str) -> ValueError:
    return ValueError(
        f"{cause}, and this call is not differentiable. Only tcsolve.solve is, and a solver's solve in b, "
        f"in one framework at a time and without MPI: use those, or {remedy}"
    )


def find_tracking(tensor: Any) -> str | None:
    """Return why taking the plain values of a tensor would lose a derivative or a transform, or None."""
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        return "needs gradients"
    if tensor.layout != torch.strided:
        return None
    # A functional tensor exports memory that does not hold its values.
    if is_recording() or torch._is_functional_tensor(tensor):
        return _TRACED
    try:
        tensor.detach().data_ptr()
    except RuntimeError:
        return _TRACED
    return None if torch.autograd.forward_ad.unpack_dual(tensor).tangent is None else "carries a tangent"


def is_recording() -> bool:
    """Whether PyTorch is recording a graph, which would capture the solution as a constant."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    is_tracing = getattr(sys.modules["torch"].jit, "is_tracing", bool)  # TorchScript is being removed
    return bool(is_tracing() or (proxies and proxies.get_proxy_mode()))


def require_dense(tensor: Any, name: str) -> None:
    if tensor.layout != sys.modules["torch"].strided:
        raise _sparse(name)


def _plain_tensor(tensor: Any, name: str) -> Any:
    """Return a tensor that DLPack can export, or raise if exporting would lose a derivative."""
    require_dense(tensor, name)
    if cause := find_tracking(tensor):
        outside = "make this call outside PyTorch's transforms"
        raise _untraceable(f"{name} {cause}", outside if cause == _TRACED else f"pass {name}.detach()")
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_floating_point() and tensor.element_size() < 4:  # NumPy lacks bfloat16 and the 8-bit types
        return tensor.float()
    return tensor


def _through_dlpack(value: Any, namespace: Any) -> tuple[Array, Restore]:
    """Import `value` by DLPack. Results go back to `namespace` or, without one, to NumPy or CuPy."""
    device_type, index = value.__dlpack_device__()
    if device_type in _DLPACK_CUDA:
        with load_cupy().cuda.Device(index):
            array = load_cupy().from_dlpack(value)
    else:
        array = np.from_dlpack(value)
    home = device_of(array)
    has_warned = False

    def restore(x: Array) -> Any:
        nonlocal has_warned
        with home.active():
            if namespace is None:
                return home.to_device(x)
            answer = namespace.from_dlpack(home.xp.asarray(home.to_device(x), order="C"))
        if is_instance(answer, "jax", "Array") and answer.dtype != x.dtype and not has_warned:
            has_warned = True
            text = f"The answer was computed in {x.dtype}, and JAX has rounded it to {answer.dtype}"
            warn_caller(LinAlgWarning(f"{text}: set jax_enable_x64, or pass float32 arrays alone."))
        return answer

    vars(restore)["framework"] = namespace if is_of_framework(value) else None
    return array, restore
