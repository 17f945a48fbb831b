"""Compile and launch the kernels in kernels/."""

import functools
from importlib import resources
from typing import Any, cast

import numpy as np

from tcsolve.arrays import Array, CupyArray
from tcsolve.device.base import OVERWRITE
from tcsolve.device.discovery import load_cupy
from tcsolve.device.layout import ceil_div, is_row_major, round_up, spans

C_TYPES = {"f": "float", "d": "double", "F": "cfloat", "D": "cdouble", "H": "unsigned short", "I": "unsigned"}
OPTIONS = ("--std=c++17",)
VECTORS_PER_READ = 4
WARP, THREADS = 32, 256  # the kernels are written for blocks of this many threads
ENOUGH_BLOCKS = 1024  # enough thread blocks to keep any GPU busy
MOST_THREADS = 1024  # CUDA's limit on the threads of a block
NULL: Any = 0  # the null pointer
_SCAN_THREADS = 512
_SHORTEST_PART = 4096  # entries; splitting a row into shorter parts saves less time than merging them takes
_VIEW = np.dtype([("data", "u8"), ("m", "i8"), ("n", "i8"), ("down", "i8"), ("across", "i8")])


def source(file: str) -> str:
    folder = resources.files("tcsolve.device.cuda") / "kernels"
    return "".join((folder / part).read_text(encoding="utf-8") for part in ("common.cuh", f"{file}.cu"))


@functools.cache
def kernel(file: str, name: str, device: int) -> Any:
    """Return one instance of a kernel template. CuPy caches the compiled code on disk."""
    module = load_cupy().RawModule(code=source(file), options=OPTIONS, name_expressions=[name])
    return module.get_function(name)


def index_of(a: Array) -> int:
    """Return the index of the GPU that holds `a`."""
    return int(cast(CupyArray, a).device.id)


def address(a: Array | None) -> int:
    return 0 if a is None else int(cast(CupyArray, a).data.ptr)


def fields(a: Array) -> tuple[int, ...]:
    """Return the members of the struct `View` (common.cuh) that describes the matrix `a`."""
    down, across = a.strides
    return address(a), *a.shape, down // a.itemsize, across // a.itemsize


def view(a: Array | None) -> Array:
    """Return a matrix as a `View` argument, which a kernel takes by value. None gives a null view."""
    return np.zeros(1, _VIEW) if a is None else np.array([fields(a)], _VIEW)


def by_value(structure: bytes) -> Array:
    return np.frombuffer(structure, f"V{len(structure)}")


def compiled_count(vectors: int) -> int:
    """Round a number of vectors up to 1, 2 or 4, the counts for which the kernels are compiled."""
    return vectors if vectors <= 2 else VECTORS_PER_READ


def cover(shape: tuple[int, int], blocks: int, compact: bool) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the grid, of at most `blocks` blocks, and the block shape for a kernel that uses FOR_EACH_ENTRY.

    If every array is contiguous along its rows (`compact`), a block covers one long piece of a row.
    Otherwise a block covers a tile, so that its rows share the cache lines of a transposed array.
    """
    m, n = shape
    width = THREADS if compact and n >= THREADS else WARP
    height = THREADS // width
    across = min(ceil_div(n, width), blocks)
    down = max(1, min(ceil_div(m, height), blocks // across))
    return (across, down), (width, height)


def reduce(
    operation: str, a: Array, x: Array, y: Array, z: Array | None, sign: int, conjugate: bool = False
) -> None:
    """Apply an operation of reduce.cu to the rows of `a` and the vectors `x`."""
    device = index_of(a)
    for group in spans(0, len(x), VECTORS_PER_READ):
        vectors = x[group]
        results = view(y[group]), view(None if z is None else z[group])
        count = compiled_count(len(vectors))
        # The block shapes must match those that reduce.cu assumes.
        if abs(a.strides[1]) <= abs(a.strides[0]) or is_row_major(a):
            name, block = "reduce_along", (128, 1)
            blocks = ceil_div(len(a), 2 if count > 2 else 4)
        else:
            name, block = "reduce_across", (WARP, THREADS // WARP)
            blocks = ceil_div(len(a), WARP)
        function = kernel("reduce", f"{name}<{operation}, {C_TYPES[a.dtype.char]}, {count}>", device)
        # A few long rows would leave most of the GPU idle, so they are split and the partial results merged.
        parts = min(ENOUGH_BLOCKS // blocks, a.shape[1] // _SHORTEST_PART)
        if parts < 2:
            function((blocks,), block, (view(a), view(vectors), *results, sign, int(conjugate)))
            continue
        shape = parts * len(vectors), len(a)
        partial = load_cupy().empty(shape, y.dtype), load_cupy().empty(shape)
        arguments = view(a), view(vectors), *map(view, partial), OVERWRITE, int(conjugate)
        function((blocks, parts), block, arguments)
        merge = kernel("reduce", f"merge_parts<{operation}>", device)
        merge(*cover((len(vectors), len(a)), ENOUGH_BLOCKS, True), (*map(view, partial), *results, sign))


def per_column(name: str, vectors: Array, *arguments: Any) -> None:
    """Launch a kernel of vectors.cu, with one thread block for each of the `vectors`."""
    threads = min(round_up(ceil_div(vectors.shape[1], 8), WARP), MOST_THREADS)
    function = kernel("vectors", f"{name}<{C_TYPES[vectors.dtype.char]}>", index_of(vectors))
    function((len(vectors),), (threads,), arguments)


def scan(
    out: Array, a: Array, rows: Array | None, x: Array | None, sizes: Array, products: Array, conjugate: bool
) -> None:
    """Launch the kernel of scan.cu, which describes the arguments."""
    height = 1 if is_row_major(a) else WARP
    parts = min(max(WARP, 1 << (a.shape[1] // 32).bit_length()), _SCAN_THREADS // height)
    types = ", ".join(C_TYPES[array.dtype.char] for array in (out, a, products))
    arguments = view(out), view(a), address(rows), view(x), view(sizes), view(products), int(conjugate)
    kernel("scan", f"scan<{types}>", index_of(a))((ceil_div(len(a), height),), (height, parts), arguments)
