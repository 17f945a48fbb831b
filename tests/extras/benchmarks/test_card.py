"""benchmarks/card.py, rehearsed and with stages of our own making, and the table that is made of its file."""

import importlib
import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support import ROOT

# It runs card.py with a stage of weight 1 for each program in its first argument.
WITH_STAGES = """
import json, sys, card
card.STAGES.clear()
for name, code in json.loads(sys.argv.pop(1)).items():
    card.STAGES[name] = card.Stage(1, "{json} {budget}", program=(sys.executable, "-c", code))
card.main()
"""
WRITES = """
import json, sys
rows = [{"budget": float(sys.argv[2]), "error": "no /data/alice/a.cu"}]
with open(sys.argv[1], "w") as file:
    json.dump({"format_version": 1, "machine": {"label": "L4"}, "results": rows}, file)
"""
HANGS = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)"


def run_card(folder, *arguments, stages=None):
    program = ["-c", WITH_STAGES, json.dumps(stages)] if stages else [ROOT / "benchmarks/card.py"]
    search = os.pathsep.join([str(ROOT / "benchmarks"), os.environ["PYTHONPATH"]])
    environment = os.environ | {"PYTHONPATH": search}
    command = [sys.executable, *program, *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=1500)
    assert "Traceback" not in done.stderr
    return done, json.loads(path.read_text()) if (path := folder / "card.json").exists() else None


def statuses(data):
    return [stage["status"] for stage in data["stages"].values()]


@pytest.fixture
def table(monkeypatch, capsys, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")

    def table(*contents, options=()):
        paths = [tmp_path / f"{number}.json" for number in range(len(contents))]
        for path, data in zip(paths, contents, strict=True):
            if data is not None:
                path.write_text(data if isinstance(data, str) else json.dumps(data))
        monkeypatch.setattr(sys, "argv", ["card_table.py", *map(str, [*paths, *options])])
        importlib.import_module("card_table").main()
        return capsys.readouterr().out.splitlines()

    return table


@pytest.mark.gpu
def test_a_rehearsal_on_the_simulator(tmp_path, table):
    pytest.importorskip("gpusim")
    done, data = run_card(tmp_path, "--small", "--limit", "1400")
    assert (done.returncode, statuses(data)) == (0, ["ok"] * 6), done.stdout
    assert "checks passed on cuda:0" in done.stdout and "known defect" in done.stdout
    stages = data["stages"]
    assert stages["peers-8192"]["failures"] == stages["peers-32768"]["failures"] == []
    kernels = " ".join(row["kernel"] for row in stages["kernels"]["results"])
    assert "swap_rows" in kernels and "cuBLAS gemmEx" in kernels
    assert stages["upload"]["results"][-1]["copy"] == "tcsolve's upload"
    with pytest.raises(SystemExit, match="from the simulator"):
        table(data)
    general, definite = (
        row.split(" | ") for row in table(data | {"simulated": False, "rehearsal": False})[2:]
    )
    assert general[:3] == [f"| {data['machine']['label']}", "gaussian", "32"] and "-" not in general
    assert float(definite[-2]) >= 0 and (general[-1] != definite[-1] == "- |")


def test_without_a_gpu_every_stage_says_so(tmp_path):
    done, data = run_card(tmp_path, "tests", "check", "--small")
    assert (done.returncode, list(data["stages"]), statuses(data)) == (1, ["check", "tests"], ["failed"] * 2)
    for stage in data["stages"].values():
        log = " ".join(stage["log"])
        assert "CuPy, which cannot be imported" in log or "no CUDA device" in log
        assert str(ROOT) not in log


def test_a_stage_that_fails_or_hangs_stops_no_other(tmp_path):
    fails = "import os, sys; print(*range(99), os.getcwd(), sys.argv[1], '1/2/3', sep='\\n'); sys.exit(3)"
    programs = {"fails": fails, "hangs": WRITES + HANGS, "skips": "raise SystemExit(77)", "works": WRITES}
    done, data = run_card(tmp_path, "--limit", "12", stages=programs)
    assert (done.returncode, statuses(data)) == (1, ["failed", "timeout", "skipped", "ok"])
    failed, hung, _, worked = data["stages"].values()
    assert failed["log"][-4:] == ["98", "~", "results.json", "1/2/3"] and len(failed["log"]) == 60
    assert hung["results"][0]["error"] == "no a.cu" and "log" not in worked
    assert data["machine"] == {"label": "L4"}


def test_the_stages_share_the_limit_and_what_earlier_ones_left(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    card, granted = importlib.import_module("card"), []
    monkeypatch.setattr(card.signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["card.py", "--json", str(tmp_path / "card.json")])
    monkeypatch.setattr(
        card, "run_command", lambda command, log, seconds: (log.touch(), granted.append(seconds))[0]
    )
    weights = [stage.weight for stage in card.STAGES.values()]
    for first in (0, 1):  # the check takes all of its time, or none; the others take all
        granted.clear()
        monkeypatch.setattr(card, "time", SimpleNamespace(monotonic=lambda i=first: sum(granted[i:])))
        with pytest.raises(SystemExit):
            card.main()
        assert 475 < sum(granted[first:]) < 480
        assert granted[first:] == pytest.approx(
            [480 * w / sum(weights[first:]) for w in weights[first:]], rel=0.01
        )


@pytest.mark.parametrize("request_", [signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_is_ended_leaves_what_it_had(tmp_path, request_):
    ends = f"import os; os.kill(os.getppid(), {request_:d})"
    done, data = run_card(tmp_path, stages={"works": WRITES, "ends": ends, "later": WRITES})
    assert done.returncode and statuses(data) == ["ok", "not run", "not run"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("tune", "no stage 'tune'"), ("--limit nan", "must be positive"), ("--json no/a.json", "cannot write")],
)
def test_a_bad_option_gets_a_message(tmp_path, arguments, message):
    done, data = run_card(tmp_path, *arguments.split())
    assert done.returncode and message in done.stderr and data is None


def measured(check="ok", label="H100", **ours):
    solvers = {"tcsolve": (0.25, 0), "cupy.linalg.solve": (1, 0), "DHgesv": (0.1, None), "DXgesv": (0.2, 1)}
    solvers |= {"DSgesv": (0.75, 0), "IRSXgesv fp16 gmres": (0.5, 0), "tcsolve fp16": (0.125, 0)}
    rows = [
        {"matrix": "gaussian", "n": 8192, "solver": solver, "seconds": seconds, "backward_error": error}
        for solver, (seconds, error) in solvers.items()
    ]
    larger = [rows[0] | {"n": 32768, "seconds": 2}]
    rows[0] |= {"precision": "fp16>fp64", **ours}
    stages = {"check": {"status": check}, "peers-8192": {"results": rows}, "peers-32768": {"results": larger}}
    kind = {"format_version": 1, "rehearsal": False, "simulated": False}
    return kind | {"machine": {"label": label}, "stages": stages}


def test_the_table_uses_the_fastest_peer_that_answered(table):
    assert table(measured(), measured(label="A|\n100"))[2:5] == [
        "| H100 | gaussian | 8192 | fp16, then fp64 | 0.250 | 4.00 | 2.00 |",
        "| H100 | gaussian | 32768 | - | 2.00 | - | - |",
        "| A 100 | gaussian | 8192 | fp16, then fp64 | 0.250 | 4.00 | 2.00 |",
    ]


def test_the_table_replaces_what_lies_between_the_markers(table, tmp_path):
    page, form = tmp_path / "page.md", "κ\n<!-- measured: begin -->\n\n{}\n\n<!-- measured: end -->\nafter\n"
    page.write_text(form.format("old"), "utf-8")
    assert table(measured(), options=["--into", page]) == []
    assert page.read_text("utf-8") == form.format("\n".join(table(measured())))
    page.write_text("<!-- measured: begin -->")
    with pytest.raises(SystemExit, match="needs the line"):
        table(measured(), options=["--into", page])
    with pytest.raises(SystemExit, match="cannot rewrite"):
        table(measured(), options=["--into", tmp_path / "absent.md"])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (measured() | {"rehearsal": True}, "from a rehearsal"),
        (measured() | {"simulated": True}, "from the simulator"),
        (measured(check="failed"), r"check did not pass \(status: failed"),
        (measured(check="timeout"), r"check did not pass \(status: timeout"),
        (measured() | {"stages": {}}, r"check did not pass \(status: not run"),
        (measured() | {"stages": {"check": {"status": "ok"}}}, "no timed solve"),
        (measured(backward_error=None), "answer is wrong for the matrix gaussian"),
        (measured() | {"format_version": 2}, "has format 2"),
        (json.dumps(measured())[:-9], "damaged: it is not JSON"),
        ({"format_version": 1, "results": []}, "not from card.py: the key 'simulated' is missing"),
        ([], "damaged: a value is of the wrong kind"),
        (measured(seconds="fast"), "damaged: a time is not a positive number"),
        (measured(seconds=-1), "damaged: a time is not a positive number"),
        (None, "cannot be read"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_the_table_refuses(table, data, cause):
    with pytest.raises(SystemExit, match=rf"1\.json is refused, because .*{cause}"):
        table(measured(), data)
