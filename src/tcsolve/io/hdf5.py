"""HDF5 files, through h5py."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tcsolve.arrays import Array
from tcsolve.io.errors import InputError
from tcsolve.io.limits import require_memory, require_numbers
from tcsolve.io.source import LazyArray, Source


def load_h5py() -> Any:
    try:
        import h5py
    except ImportError as error:
        raise ImportError("HDF5 files need h5py: pip install h5py") from error
    return h5py


def list_datasets(path: Path) -> list[str]:
    """Return the name of every dataset, and of every link to one."""
    h5py, names = load_h5py(), list[str]()
    with h5py.File(path, "r") as file:
        file.visit_links(names.append)
        return [name for name in names if isinstance(file.get(name), h5py.Dataset)]


@contextlib.contextmanager
def open_dataset(path: Path, name: str | None, choose: Callable[[dict[str, int]], str]) -> Iterator[Any]:
    """Yield the dataset `name`, unread. If there is none, `choose` picks one from {name: ndim} of all."""
    h5py = load_h5py()
    dimensions: dict[str, int] = {}

    def collect(key: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            dimensions[key] = item.ndim

    with h5py.File(path, "r") as file:
        if not name or not isinstance(file.get(name), h5py.Dataset):  # visititems would not follow a link.
            file.visititems(collect)
            name = choose(dimensions)
        require_numbers(file[name].dtype)
        yield file[name]


@contextlib.contextmanager
def open_hdf5(source: Source) -> Iterator[LazyArray]:
    with open_dataset(source.path, source.name, source.choose) as dataset:
        yield LazyArray(dataset.shape or (), lambda: read_dataset(dataset))


def read_dataset(dataset: Any) -> Array:
    if dataset.shape is None:
        raise InputError(f"the dataset {dataset.name} is empty")
    require_memory(dataset.shape, dataset.dtype)
    return np.asarray(dataset[()])
