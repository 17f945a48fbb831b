"""``tcsolve tune`` and its profile. No test looks at a time."""

import json
import re
import sys

import pytest

from tcsolve.device import gpu

TUNE = "tune", "--device", "cpu", "--budget", "0.5"
OTHER = {"another card": {"settings": {"block": 4096, "from a later release": 1}}}


@pytest.fixture
def profile(shell):
    shell.env["TCSOLVE_PROFILE"] = str(shell / "settings/profile.json")
    return shell / "settings/profile.json"


def write(profile, text):
    profile.parent.mkdir()
    profile.write_text(text)


def test_an_entry_is_added_and_then_applies(shell, profile):
    write(profile, json.dumps({"format_version": 1, "devices": OTHER}))
    assert re.search(r"^cpu +the defaults", shell.run("info")[0], re.MULTILINE)
    out, err = shell.run(*TUNE)
    assert re.search(r"tcsolve (pays from|does not pay up to) order \d+", out.splitlines()[-1])
    assert (str(profile) in out, "scipy.linalg.solve" in out) == (True, True)
    assert all("the times varied" in line for line in err.splitlines())

    entries = json.loads(profile.read_text(), parse_constant=pytest.fail)["devices"]
    assert entries.pop("another card") == OTHER["another card"]
    ((kind, entry),) = entries.items()
    assert entry["measured"]["comparisons"][0]["order"] == 256
    assert [path.name for path in profile.parent.iterdir()] == ["profile.json"]

    out, err = shell.run("info")
    assert re.search(rf"^profile +{re.escape(str(profile))}$", out, re.MULTILINE)
    assert f"""the profile's entry "{kind}" (block {entry["settings"]["block"]},""" in out
    assert err == ""


def test_a_damaged_profile_is_warned_of_and_set_aside(shell, profile):
    write(profile, "{ block: 5")
    job = shell.system()
    _, err = shell.run(
        "solve", "a.npy", "b.npy", "-o", "x.npy", "--report", "report.json", "--precision", "fp32"
    )
    shell.check(job)
    assert shell.report()["status"] == "ok"
    for told in (err, shell.run("info")[1]):
        assert re.fullmatch(rf"tcsolve: warning: The profile {re.escape(str(profile))} .*not JSON.*\n", told)
    assert "profile.json.damaged" in shell.run(*TUNE)[1]
    assert profile.with_suffix(".json.damaged").read_text() == "{ block: 5"
    assert shell.run("info")[1] == ""


def test_a_profile_of_a_later_release_is_left_alone(shell, profile):
    write(profile, '{"format_version": 2}')
    assert "will not overwrite" in shell.error(*TUNE)
    assert profile.read_text() == '{"format_version": 2}'


def test_a_failed_write_keeps_the_old_profile(shell, profile):
    write(profile, before := json.dumps({"format_version": 1, "devices": OTHER}))
    code = """import os, unittest.mock as mock
os.fsync = mock.Mock(side_effect=OSError(28, "No space left on device"))
from tcsolve.cli import main; main()"""
    assert "No space left" in shell.error(*TUNE, program=(sys.executable, "-c", code))
    assert {path.name: path.read_text() for path in profile.parent.iterdir()} == {"profile.json": before}


def test_mistakes_are_found_before_measuring(shell, profile):
    for budget in ("0", "nan"):
        assert "--budget must be" in shell.error("tune", "--budget", budget, status=2)
    profile.mkdir(parents=True)
    out, err = shell.run(*TUNE, status=1)
    assert (out, "it is a folder" in err) == ("", True)


@pytest.mark.ranks
def test_ranks_measure_each_kind_of_device_once(shell, profile):
    code = """from mpi4py import MPI
from tcsolve.cli import main
from tcsolve.device import CPU
CPU.kind = lambda: f"kind {MPI.COMM_WORLD.rank % 2}"
main()"""
    out, _ = shell.run(*TUNE, program=(sys.executable, "-c", code), ranks=3)
    assert list(json.loads(profile.read_text())["devices"]) == ["kind 0", "kind 1"]
    assert out.count("Gaussian systems on") == 2


@pytest.mark.gpu
def test_a_gpu_is_tuned_over_a_profile_with_settings_that_are_gone(shell, profile):
    settings = {"inverses": False, "graphs": False, "own_column": 1.3, "block": 512}
    write(profile, json.dumps({"format_version": 1, "devices": {gpu().kind(): {"settings": settings}}}))
    out, err = shell.run("info")
    assert ("block 512" in out, err) == (True, "")
    shell.run("tune", "--device", "cuda", "--budget", "1")
    tuned = json.loads(profile.read_text())["devices"][gpu().kind()]["settings"]
    assert "graphs" not in tuned and 0 < tuned["own_column"] != 1.3
