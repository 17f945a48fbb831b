"""Stand-in shared libraries whose every entry point calls a Python function."""

import atexit
import ctypes
import functools
import gc
import os
import platform
import re
import struct
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

from . import cache

HERE = Path(__file__).parent
HEADER = (HERE / "kernel.h").read_text()
ARM = platform.machine() == "aarch64"
FLAGS = [
    "-shared",
    "-fPIC",
    "-fno-plt",
    "-fno-semantic-interposition",
    "-w",
    "-march=native",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-fno-math-errno",
]
# Part of the cache's keys, because a cache may move between machines.
CPU = re.findall(r"^(?:flags|Features).*", Path("/proc/cpuinfo").read_text(), re.M)[:1]
WORDS = 24  # integer arguments forwarded; two floating-point registers follow them

# Name prefix -> status for: invalid argument, not modelled, failed while running.
STATUSES = {"cuda": (1, 801, 700), "cublas": (7, 15, 13), "cusolver": (3, 9, 6), "cusparse": (3, 10, 6),
            "curand": (104, 999, 201), "nccl": (4, 5, 1), "cu": (1, 801, 700)}  # fmt: skip
LIBRARIES = {"cublas": "libcublas.so.13", "cusolver": "libcusolver.so.12", "curand": "libcurand.so.10",
             "cusparse": "libcusparse.so.12", "nccl": "libnccl.so.2"}  # fmt: skip

API, NAMES, LOCK = {}, [], threading.RLock()
SHORTCUTS = {}  # entry point of the runtime -> a C function that answers in place of its model
AT_EXIT = {}  # library -> what returns the address of a C function that answers once Python cannot
# All of the address space but the null pointer: the byte at `address` is HOST[address - 1].
HOST = memoryview((ctypes.c_uint8 * 2**57).from_address(1)).cast("B")


class Status(Exception):
    """An error status that a correct program may meet, such as out of memory."""


class Invalid(Exception):
    """An argument that the real library refuses, with `status` if it has a special one for the case."""

    def __init__(self, message, status=None):
        super().__init__(message)
        self.status = status


class Fault(Exception):
    """Something that crashes, hangs or corrupts data on a real device."""


class NotModelled(Exception):
    """Something valid that the simulator lacks."""


def api(names, signature=""):
    """Register a model of C entry points. Signature: i int32, l int64, p pointer or size, * all raw words."""

    def raw(memory, offset):
        return [struct.unpack_from(f"{WORDS + 2}Q", memory, offset)]

    layout = "".join({"i": "i4x", "l": "q"}.get(kind, "Q") for kind in signature)
    unpack = raw if signature == "*" else struct.Struct(layout).unpack_from

    def register(function):
        for name in names.split():
            API[name] = (function, unpack)
            SHORTCUTS.pop(name, None)
        return function

    return register


def write(address, code, *values):
    data = struct.pack(code, *values)
    HOST[address - 1 : address - 1 + len(data)] = data


def read_bytes(address, size):
    return HOST[address - 1 : address - 1 + size].tobytes()


@functools.cache
def _machine():
    from .machine import machine

    return machine


_strings = {}


def c_string(text):
    return ctypes.addressof(_strings.setdefault(text, ctypes.create_string_buffer(text.encode())))


@ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_int, ctypes.c_uint64)
def _dispatch(number, words):
    machine, name = _machine(), NAMES[number]
    try:
        if name not in API:
            raise NotModelled("this entry point")
        function, unpack = API[name]
        args = unpack(HOST, words - 1)
        with LOCK:
            collecting = gc.isenabled()
            gc.disable()  # CuPy's destructors would call in halfway through this call
            try:
                machine.call, machine.thread.collecting = name, collecting
                return function(*args) or 0
            finally:
                if collecting:
                    gc.enable()
    except Status as error:
        machine.last_error = str(error.args[1])
        return error.args[0]
    except BaseException as error:
        statuses = next(codes for prefix, codes in STATUSES.items() if name.startswith(prefix))
        if not isinstance(error, (Invalid, Fault, NotModelled)):
            traceback.print_exc()
        machine.report(f"{name}: {type(error).__name__}: {error}")
        if isinstance(error, Invalid):
            return error.status or statuses[0]
        return statuses[1 if isinstance(error, NotModelled) else 2]


def pause(seconds):
    """Sleep inside an entry point, and let the program's other threads call in meanwhile."""
    machine = _machine()
    call = machine.call
    if machine.thread.collecting:
        gc.enable()
    LOCK.release()
    try:
        time.sleep(seconds)
    finally:
        LOCK.acquire()
        gc.disable()
        machine.call = call


def build(source, *flags, version_script=None, mode=os.RTLD_LOCAL):
    """Compile C source, once per cache, and load it."""

    def gcc(draft):
        command = ["gcc", *FLAGS, *flags, f"-I{HERE}", "-xc", "-", "-lm", "-o", draft]
        script = draft.with_name(f"{draft.name}-map")
        if version_script:
            script.write_text(version_script)
            command.append(f"-Wl,--version-script={script}")
        done = subprocess.run(command, input=source, text=True, capture_output=True)
        script.unlink(missing_ok=True)
        if done.returncode:
            raise NotModelled(f"gcc failed:\n{done.stderr[:2000]}")

    return ctypes.CDLL(str(cache.file((source, HEADER, flags, FLAGS, CPU), "so", gcc)), mode=mode)


def _stand_in(soname, names, versioned):
    words = ", ".join(f"a{i}" for i in range(WORDS))
    params = ", ".join(f"u64 a{i}" for i in range(WORDS))
    lines = ['#include "kernel.h"', "u64 (*dispatch)(int, u64 *); int first;"]
    for number, name in enumerate(names):
        lines.append(
            f"u64 {name}({params}, double x, double y) {{ u64 w[] = {{{words}, bits_f64(x), bits_f64(y)}};"
            f" return dispatch ? dispatch(first + {number}, w) : 0; }}"
        )
    script = f"{soname} {{ global: *; }};" if versioned else None
    library = build("\n".join(lines), "-O1", "-Wl,-Bsymbolic", f"-Wl,-soname,{soname}", version_script=script)
    dispatch = ctypes.c_void_p.in_dll(library, "dispatch")
    dispatch.value = ctypes.cast(_dispatch, ctypes.c_void_p).value
    successor = AT_EXIT.get(soname, lambda: None)  # CuPy's destructors outlive the interpreter's modules
    atexit.register(lambda: setattr(dispatch, "value", successor()))
    ctypes.c_int.in_dll(library, "first").value = len(NAMES)
    NAMES.extend(names)
    return library


def _symbols(pattern, paths, *options):
    """The matches of `pattern` in what nm lists for these libraries."""

    def search():
        listing = subprocess.run(["nm", *options, *paths], capture_output=True, text=True, check=True).stdout
        return re.findall(pattern, listing, re.M)

    files = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return cache.value((pattern, files, options), search)


def load_libraries(runtime_path):
    """Serve stand-ins through cuda.pathfinder. Like NVIDIA's wheels, they load only when asked for there."""
    import cuda.pathfinder

    bindings = Path(runtime_path).parents[1] / "libs"
    real = cuda.pathfinder.load_nvidia_dynamic_lib

    @functools.cache
    def load(prefix):
        if prefix not in LIBRARIES:
            return real(prefix)
        if prefix == "cusolver":
            load("cublas"), load("cusparse")
        wanted = set(_symbols(r" (\w+)(?:@\S+)?$", list(bindings.glob(f"{prefix}.*.so")), "-Du"))
        names = sorted(n for n in wanted | set(API) if n.startswith(prefix))
        library = _stand_in(LIBRARIES[prefix], names, versioned=prefix != "nccl")
        return cuda.pathfinder.LoadedDL(library._name, False, library._handle, "gpusim")

    _stand_in("libcuda.so.1", sorted(n for n in API if n[:2] == "cu" and n[2].isupper()), versioned=False)
    cuda.pathfinder.load_nvidia_dynamic_lib = load


def redirect_runtime(path):
    """CuPy links the CUDA runtime statically: make each of its entry points jump to a stand-in."""
    found = _symbols(r"^(\w+) [tT] (cuda[A-Z]\w*|PyInit_runtime)$", [Path(path)])
    table = {name: int(address, 16) for address, name in found}
    names = sorted(table.keys() - {"PyInit_runtime"})
    if "cudaMalloc" not in names:
        sys.exit("gpusim: this CuPy build is not supported; install cupy-cuda13x==14.2.0")
    library = _stand_in("libgpusim-runtime.so", names, versioned=False)
    base = ctypes.cast(ctypes.CDLL(path).PyInit_runtime, ctypes.c_void_p).value - table["PyInit_runtime"]
    page = os.sysconf("SC_PAGE_SIZE")
    low, high = base + min(map(table.get, names)) & -page, base + max(map(table.get, names)) + 16
    protect = ctypes.CDLL(None).mprotect
    protect(ctypes.c_void_p(low), ctypes.c_size_t(high - low), 7)
    for name in names:
        target = ctypes.cast(SHORTCUTS.get(name) or getattr(library, name), ctypes.c_void_p).value
        if ARM:  # ldr x16, +8; br x16
            write(base + table[name], "<IIQ", 0x58000050, 0xD61F0200, target)
        else:  # movabs r11, target; jmp r11
            write(base + table[name], "<2sQ3s", b"\x49\xbb", target, b"\x41\xff\xe3")
    protect(ctypes.c_void_p(low), ctypes.c_size_t(high - low), 5)
    flush = build("void flush(char *a, char *b) { __builtin___clear_cache(a, b); }").flush
    flush(ctypes.c_void_p(low), ctypes.c_void_p(high))
