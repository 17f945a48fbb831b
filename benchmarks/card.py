"""Check a GPU, time it beside its peers, and run the core tests, all within eight minutes.

It needs no installation and no network. A stage that fails or runs out of time stops no other, and the
time that it leaves goes to the later ones. One JSON file holds everything; card_table.py reads it.
"""

import argparse
import contextlib
import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from harness.stages import ROOT, SKIPPED, STAGES, Stage

_GRACE = 8.0  # seconds for an interrupted command to print what it has, and then to die
_TAIL = 60  # lines


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"some of {', '.join(STAGES)} (all)")
    parser.add_argument("--json", type=Path, default="card.json", help="the file to write (%(default)s)")
    parser.add_argument("--limit", type=float, default=480, help="seconds for the whole run (%(default)s)")
    parser.add_argument("--small", action="store_true", help="rehearse at sizes whose times mean nothing")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]!r}; the stages are {', '.join(STAGES)}")
    if not 0 < arguments.limit < math.inf:
        parser.error("--limit must be positive and finite")
    return arguments


def run_command(command: list[str], log: Path, seconds: float) -> int | None:
    """Return the exit status, or None if time ran out. Nothing that the command started outlives it."""
    search = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search, "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    grace = min(_GRACE, seconds / 6)
    with log.open("w") as stream:
        streams = {"stdin": subprocess.DEVNULL, "stdout": stream, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **streams)
    try:
        return process.wait(seconds - grace)
    except subprocess.TimeoutExpired:
        return None
    finally:
        for request, part in ((signal.SIGINT, 0.75), (signal.SIGKILL, 0.25)):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, request)
                process.wait(part * grace)


def anonymous(value: Any) -> Any:
    """Drop the folders from the paths in a text, since they may name the sender."""
    if not isinstance(value, str):
        return value
    for folder in (ROOT, os.path.expanduser("~")):  # noqa: PTH111 (Path's raises for a user without a home)
        value = value.replace(str(folder), "~") if Path(folder).name else value
    return re.sub(r"""(?<![\w.)])[.~]*/[^\s"':]*/""", "", value)


def run_stage(stage: Stage, small: bool, seconds: float) -> dict[str, Any]:
    """Return the status, with all that the stage's script had written by its end."""
    began, outcome = time.monotonic(), {}
    with tempfile.TemporaryDirectory() as folder:
        log, results = Path(folder, "log"), Path(folder, "results.json")
        code = run_command(stage.command(small, results, budget=0.8 * seconds), log, seconds)
        text = log.read_text(errors="replace")
        with contextlib.suppress(OSError, ValueError):  # it writes none, or ended before or while it did
            outcome = json.loads(
                results.read_bytes(), object_pairs_hook=lambda pairs: {k: anonymous(v) for k, v in pairs}
            )
            del outcome["format_version"]
    print(text, flush=True)
    status = {0: "ok", SKIPPED: "skipped", None: "timeout"}.get(code, "failed")
    if status != "ok":
        outcome |= {"exit_status": code, "log": anonymous(text).splitlines()[-_TAIL:]}
    return {"status": status, "seconds": round(time.monotonic() - began, 1), **outcome}


def save(path: Path, data: dict[str, Any]) -> None:
    """Replace the file in one step, so that a run that is killed leaves a whole one."""
    draft = Path(f"{path}.part")
    try:
        draft.write_text(json.dumps(data, indent=1) + "\n")
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        sys.exit(f"cannot write {path}: {error.strerror}")


def main() -> None:
    arguments = parse()
    deadline = time.monotonic() + 0.995 * arguments.limit  # Python has to start and to end as well
    for request in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # so that the running stage is ended
        if signal.getsignal(request) != signal.SIG_IGN:  # as under nohup
            signal.signal(request, lambda *_: sys.exit(f"stopped; {arguments.json} has the finished stages"))
    names = [name for name in STAGES if name in (arguments.stages or STAGES)]
    stages = {name: {"status": "not run"} for name in names}
    kind = {"format_version": 1, "rehearsal": arguments.small, "simulated": "GPUSIM" in os.environ}
    data = kind | {"machine": None, "stages": stages}
    save(arguments.json, data)
    for place, name in enumerate(names):
        share = STAGES[name].weight / sum(STAGES[later].weight for later in names[place:])
        seconds = share * max(0, deadline - time.monotonic())
        print(f"==== {name}, for {seconds:.0f} s at most", flush=True)
        stages[name] = run_stage(STAGES[name], arguments.small, seconds)
        data["machine"] = stages[name].pop("machine", data["machine"])
        save(arguments.json, data)
    for name, stage in stages.items():
        print(f"{name:<13}{stage['status']:<8}{stage['seconds']:>5.0f} s")
    print(f"Wrote {arguments.json}{', a rehearsal whose times mean nothing' if arguments.small else ''}.")
    sys.exit(any(stage["status"] in ("failed", "timeout") for stage in stages.values()))


if __name__ == "__main__":
    main()
