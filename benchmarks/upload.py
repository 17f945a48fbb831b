"""Measure the rate at which a NumPy matrix reaches a GPU.

The host's part is the copy into two staging buffers, chunk by chunk. It needs no GPU, and is set beside
the same copy on one thread. With a GPU, the whole upload and cupy.asarray are set beside a copy from
pinned memory, which has the speed of the link.
"""

from collections import deque

import numpy as np
from harness import output
from harness.arguments import add_device, parser_for, positive

from tcsolve.cli.tune.timing import Contender, plain, race
from tcsolve.device import Device
from tcsolve.device.cuda import upload
from tcsolve.device.layout import spans

_COLUMNS = [
    ("copy", "copy", ""),
    *output.TIME,
    ("GB/s", "gb_per_second", ".1f"),
    ("speedup", "speedup", ".2f"),
]


def host_part(device: Device, a: np.ndarray) -> dict[str, Contender]:
    staging = (upload.pinned if device.is_gpu else np.empty)(upload.staging_shape(a), a.dtype)

    def on_one_thread() -> None:
        for number, rows in enumerate(spans(0, len(a), staging.shape[1])):
            staging[number % 2, : rows.stop - rows.start] = a[rows]

    return {
        "plain copy on one thread": plain(on_one_thread),
        "tcsolve's host part": plain(lambda: deque(upload.staged(a, staging), 0)),
    }


def whole_upload(device: Device, a: np.ndarray) -> dict[str, Contender]:
    into, pinned = device.xp.empty(a.shape, a.dtype), upload.pinned(a.shape, a.dtype)
    pinned[...] = a
    return {
        "copy from pinned memory": plain(into.set, pinned),
        "cupy.asarray": plain(device.xp.asarray, a),
        "tcsolve's upload": plain(lambda: deque(device.pieces(a, into), 0)),
    }


def main() -> None:
    parser = parser_for(__doc__, repeats=5)
    add_device(parser)
    parser.add_argument("--size", type=positive, default=8192, help="the order (%(default)s)")
    arguments = parser.parse_args()
    n, device, results = arguments.size, arguments.device, []
    a = np.arange(n * n, dtype=float).reshape(n, n)
    with device.active():
        for contenders in [host_part, whole_upload] if device.is_gpu else [host_part]:
            timings = race(contenders(device, a), arguments.repeats, device.wait)
            baseline = next(iter(timings))
            rows = [
                {"copy": name, "n": n, "gb_per_second": a.nbytes / timing.median / 1e9, "baseline": baseline}
                | {"speedup": timings[baseline].median / timing.median, **timing.figures()}
                for name, timing in timings.items()
            ]
            output.print_table(f"n = {n}; speedup over a {baseline}", _COLUMNS, rows)
            results += rows
            output.save(arguments.json, output.machine(device), results=results)


if __name__ == "__main__":
    main()
