"""The stages of card.py.

Nothing here imports tcsolve or CuPy, so that a fault of either is a failed stage and not the end.
"""

import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
SKIPPED = 77  # the exit status of a script that has found nothing to do
_KERNEL = r"(?:__global__ void (?:__launch_bounds__\(.*?\)\s+)?|^REDUCTION\()(\w+)"
# Those that tell the most come first, in case time runs out.
_CORE_TESTS = [
    "tests/unit/test_kernels.py",
    *(f"tests/gpu/test_{name}.py" for name in ("leaves", "windows", "gpu", "fast_path", "small_systems")),
    "tests/unit/test_upload.py",
    *(f"tests/api/test_{name}.py" for name in ("solve", "cholesky", "lstsq", "solver")),
]
# Without a GPU every test would skip, and the stage would pass.
_PYTEST = "import pytest, tcsolve.device as d; d.gpu().require_libraries(); raise SystemExit(pytest.main())"
_TESTS = "env", "OPENBLAS_NUM_THREADS=1", sys.executable, "-c", _PYTEST, *_CORE_TESTS
_WORKERS = f"-n {min(6, os.cpu_count() or 1)} --dist worksteal" if find_spec("xdist") else ""
_PEERS = "benchmarks/run.py --device cuda --problems solve pos --json {json} --budget {budget}"


class Stage(NamedTuple):
    weight: int  # its seconds out of 480, if no stage before it leaves any
    words: str  # the arguments of `program`
    full: str = ""  # further ones for a real run
    small: str = ""  # and for a rehearsal
    program: tuple[str, ...] = (sys.executable,)

    def command(self, small: bool, json: Path, budget: float) -> list[str]:
        words = f"{self.words} {self.small if small else self.full}".split()
        return [*self.program, *(word.format(json=json, budget=budget) for word in words)]


# The check may have to compile 300 kernels, and no figure counts unless it ends. The last two stages could
# use any amount of time, so they come after those that leave some.
STAGES = {
    "check": Stage(240, "-m tcsolve check --device cuda"),
    "peers-8192": Stage(45, _PEERS, "--sizes 8192", "--sizes 32 --repeats 1 --matrices gaussian"),
    "kernels": Stage(25, "benchmarks/kernels.py --json {json}", "", "--size 300 --repeats 1"),
    "upload": Stage(15, "benchmarks/upload.py --device cuda --json {json}", "--size 16384", "--size 300"),
    "peers-32768": Stage(105, _PEERS + " --repeats 1", "--sizes 32768", "--sizes 48 --matrices definite"),
    "tests": Stage(50, "-q -p no:cacheprovider --tb=short -m gpu", _WORKERS, "-k stream_is_used", _TESTS),
}


def our_kernels() -> list[str]:
    sources = "".join(path.read_text("utf-8") for path in (ROOT / "src").rglob("*.cu"))
    return sorted(set(re.findall(_KERNEL, sources, re.MULTILINE)) - {"name"})
