"""MATLAB's .mat files: versions 4 to 7 through SciPy, and 7.3, which is HDF5, through h5py."""

import contextlib
from collections.abc import Collection, Iterator
from typing import IO, Any

import numpy as np
import scipy.io
import scipy.sparse

from tcsolve.arrays import Array
from tcsolve.io.hdf5 import load_h5py, read_dataset
from tcsolve.io.limits import densify, require_memory
from tcsolve.io.source import LazyArray, Source

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_NUMERIC = {"double", "single", "logical", "sparse", *_INTEGERS}
_HIDDEN = "__function_workspace__"  # This looks like an array of bytes, but holds functions and objects.

Variable = tuple[tuple[int, ...], str, IO[bytes]]  # the shape, the MATLAB class, and a file to load it from


@contextlib.contextmanager
def open_matlab(source: Source) -> Iterator[LazyArray]:
    with source.path.open("rb") as stream:
        if scipy.io.matlab.matfile_version(stream)[0] == 2:  # SciPy's number for version 7.3
            with load_h5py().File(source.path, "r") as file:
                members = dict(_members(file))
                yield _stored_in_hdf5(members[_choose(source, members)])
            return
        variables = dict(_variables(stream))
        arrays = [name for name, (_, kind, _) in variables.items() if kind in _NUMERIC]
        fields: dict[str, Any] = {}
        if (source.name or source.role) not in arrays:
            for name, (_, kind, file) in variables.items():
                if kind == "struct":
                    fields.update(_fields(name, _load(file, name)))
        name = _choose(source, [*arrays, *fields])
        if name in fields:
            field = fields[name]
            yield LazyArray(field.shape, lambda: _dense(field, single=field.dtype.char in "fF"))
        else:
            shape, kind, file = variables[name]
            require_memory(shape, "f" if kind == "single" else "d")
            yield LazyArray(shape, lambda: _dense(_load(file, name), single=kind == "single"))


def _choose(source: Source, names: Collection[str]) -> str:
    """Choose among the variables and the struct fields called A or b; if there are none, among all fields."""
    if source.name is not None:
        return source.choose(names)
    variables = [name for name in names if "." not in name]
    in_any_case = [name for name in names if name.partition(".")[2].lower() == source.role.lower()]
    in_same_case = [name for name in in_any_case if name.endswith(source.role)]
    return source.choose(variables + (in_same_case or in_any_case) or names)


def _variables(stream: IO[bytes]) -> Iterator[tuple[str, Variable]]:
    try:
        listed = [(entry, stream) for entry in scipy.io.whosmat(stream)]
    except TypeError:  # whosmat fails on an object without a shape, such as a table, so list them one by one.
        listed = []
        for _, part in scipy.io.matlab.varmats_from_mat(stream):
            with contextlib.suppress(TypeError):
                listed.append((scipy.io.whosmat(part)[0], part))
    for (name, shape, kind), file in listed:
        if name != _HIDDEN and 0 not in shape:
            yield name, (shape, kind, file)


def _load(file: IO[bytes], name: str) -> Any:
    return scipy.io.loadmat(file, variable_names=[name], spmatrix=False)[name]


def _fields(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the numeric arrays in a struct, at any depth, under their dotted names."""
    if type(value) is not np.ndarray and not scipy.sparse.issparse(value):  # Objects are subclasses.
        return
    if value.dtype.kind in "biufc" and 0 not in value.shape:
        yield name, value
    elif value.dtype.names and value.size == 1:
        for field in value.dtype.names:
            yield from _fields(f"{name}.{field}", value[field].item())


def _dense(value: Any, single: bool) -> Array:
    array = densify(value) if scipy.sparse.issparse(value) else np.asarray(value)
    # MATLAB stores whole numbers in the narrowest type that holds them, whatever their class.
    real = np.dtype("f" if single else "d")
    return array.astype(np.result_type(real, "F") if array.dtype.kind == "c" else real, copy=False)


def _stored_in_hdf5(item: Any) -> LazyArray:
    if "MATLAB_sparse" not in item.attrs:
        return LazyArray(item.shape[::-1], lambda: _values(item).T)  # MATLAB writes column by column.
    starts = read_dataset(item["jc"])
    shape = int(item.attrs["MATLAB_sparse"]), len(starts) - 1
    if "data" not in item:  # The matrix is zero.
        return LazyArray(shape, lambda: densify(scipy.sparse.csc_array(shape)))
    parts = _values(item["data"]), read_dataset(item["ir"]), starts
    return LazyArray(shape, lambda: densify(scipy.sparse.csc_array(parts, shape=shape)))


def _members(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the numeric arrays in a file of version 7.3, including those in structs."""
    for name, item in group.items():
        kind = np.bytes_(item.attrs.get("MATLAB_class", "")).decode()
        if item.attrs.get("MATLAB_empty"):  # The dataset of an empty array holds its shape, and no entries.
            continue
        if kind == "struct":
            yield from _members(item, f"{prefix}{name}.")
        elif kind in _NUMERIC:
            yield prefix + name, item


def _values(dataset: Any) -> Array:
    array = read_dataset(dataset)
    return array["real"] + 1j * array["imag"] if array.dtype.names else array
