"""A ZIP archive of one JSON header and some .npy arrays, which rank 0 alone reads or writes.

Matrices pass through that rank in strips. Every method is collective.
"""

import json
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from tcsolve.arrays import Array, DType
from tcsolve.device import CPU, device_of, to_host
from tcsolve.device.layout import is_row_major
from tcsolve.matrix.comm import Comm
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.strips import cut_into_strips, gather_strips, places_in_strip
from tcsolve.matrix.structure import WHOLE, StoredPart

HEADER = "solver.json"


class Writer:
    """`stream` is None on every rank but 0. The archive is complete once `stack` has been closed."""

    def __init__(self, stream: IO[bytes] | None, comm: Comm, stack: ExitStack) -> None:
        self._comm = comm.on(CPU)
        self._zip = stack.enter_context(zipfile.ZipFile(stream, "w")) if stream else None

    def write_header(self, header: dict[str, Any]) -> None:
        if self._zip:
            self._zip.writestr(zipfile.ZipInfo(HEADER), json.dumps(header, indent=1, allow_nan=False))

    def write_array(self, name: str, array: Array) -> None:
        """Write an array that every rank holds."""
        if self._zip:
            with self._zip.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, np.ascontiguousarray(to_host(array)), (1, 0), allow_pickle=False)

    def write_matrix(self, name: str, a: Matrix, part: StoredPart = WHOLE) -> None:
        """Write a matrix in the memory order that it has, and with zeros outside `part`."""
        by_rows = self._comm.bcast(is_row_major(a.local))
        header = {"descr": npy.dtype_to_descr(a.dtype), "fortran_order": not by_rows, "shape": a.shape}
        a, part = (a, part) if by_rows else (a.H, part.transposed)
        with ExitStack() as stack:
            if member := self._zip and stack.enter_context(
                self._zip.open(f"{name}.npy", "w", force_zip64=True)
            ):
                npy.write_array_header_1_0(member, header)
            for rows, strip in gather_strips(a):
                if member:
                    member.write(np.ascontiguousarray(part.complete(np, strip, rows.start)).data)


class Reader:
    """`stream` is None on every rank but 0. Any fault in it is a ValueError that gives its `name`."""

    def __init__(self, stream: IO[bytes] | None, name: str, comm: Comm) -> None:
        self.name, self._comm, self._zip = name, comm, None
        header: Any = None
        if stream:
            with self.blaming():
                self._zip = zipfile.ZipFile(stream)
                header = json.loads(self._zip.read(HEADER))
        self.header: dict[str, Any] = comm.bcast(header)

    @contextmanager
    def blaming(self) -> Iterator[None]:
        """A damaged archive can make the libraries that read it raise nearly anything."""
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:
            cause = error.args[0] if isinstance(error, KeyError) else error
            raise ValueError(f"{self.name} is damaged, or is not a saved solver ({cause})") from error

    def read_array(self, name: str, shape: tuple[int, ...], dtype: DType) -> Array:
        """Return an array on every rank."""
        array: Array = np.empty(0)
        if self._zip:
            with self.blaming():
                member, stored, is_fortran = self._open(name, shape, dtype)
                flat = np.frombuffer(member.read(), stored)
                array = flat.reshape(shape, order="F" if is_fortran else "C").astype(dtype)
        return self._comm.bcast(array)

    def is_by_rows(self, name: str, shape: tuple[int, int], dtype: DType) -> bool:
        """Return the memory order of a matrix, once it is known to have this shape and type."""
        with self.blaming():
            is_fortran = self._zip is not None and self._open(name, shape, dtype)[2]
        return not self._comm.bcast(is_fortran)

    def read_matrix(self, name: str, a: Matrix) -> None:
        """Fill this process's share of `a`."""
        shape, comm, device = a.shape, self._comm, device_of(a.local)
        a = a if self.is_by_rows(name, shape, a.dtype) else a.H
        if self._zip:
            member, stored, _ = self._open(name, shape, a.dtype)
        for rows in cut_into_strips(a):
            target = a.local[a.rows.span(rows.start, rows.stop)]
            if self._zip:
                with self.blaming():  # the checksum is tested as the last byte is read
                    count = (rows.stop - rows.start) * a.shape[1]
                    flat = np.frombuffer(member.read(count * stored.itemsize), stored, count)
                mine = strip = flat.astype(a.dtype, copy=False).reshape(-1, a.shape[1])
            if comm.size > 1:
                places = places_in_strip(a, rows) if comm.rank == 0 else {}
                pieces = {rank: np.ascontiguousarray(strip[place]) for rank, place in places.items()}
                mine = np.empty(target.shape, a.dtype) if comm.rank else pieces.pop(0)
                comm.exchange(list(pieces.items()), [(0, mine)] if comm.rank else [])
            with device.active():
                target[...] = device.to_device(mine)

    def _open(self, name: str, shape: tuple[int, ...], dtype: DType) -> tuple[IO[bytes], DType, bool]:
        """Return a member at its first entry, the type in its byte order, and whether it goes by columns."""
        assert self._zip is not None
        info = self._zip.getinfo(f"{name}.npy")
        member = self._zip.open(info)
        npy.read_magic(member)
        found, is_fortran, stored = npy.read_array_header_1_0(member)
        size = member.tell() + int(np.prod(shape)) * dtype.itemsize
        if (found, stored.newbyteorder("="), info.file_size) != (shape, dtype, size):
            raise ValueError(f"{info.filename} does not hold an array of {dtype} with shape {shape}")
        return member, stored, is_fortran
