"""The profile: what a solve takes from it, and what a damaged one does."""

import json
import logging
import os
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
from support import assert_contract, normal

import tcsolve
from tcsolve.device import CPU, named, profile_file

# The file of the first release that wrote profiles. Every later one has to read it.
FORMAT_1 = """{
  "format_version": 1,
  "devices": {
    "KIND": {
      "settings": {"block": 48, "leaf": 16, "lookahead": true, "fp16": 9.5, "tf32": 4.5, "fp32": 2.5,
                   "fp64": 1.5, "bandwidth": 70.0, "column": 0.0, "latency": 800.0},
      "measured": {"date": "2026-12-25", "tcsolve_version": "0.1.0", "order": 4096, "pays_from": null}
    }
  }
}"""


@pytest.fixture
def path(tmp_path, monkeypatch, device):
    """Where the profile goes. The devices read it afresh, and forget it after the test."""
    monkeypatch.setenv("TCSOLVE_PROFILE", str(tmp_path / "profile.json"))
    for target in {CPU, named(device)}:
        monkeypatch.setattr(target, "profile", None)
        del target.profile
    return tmp_path / "profile.json"


def save(path, kind, **settings):
    path.write_text(json.dumps({"format_version": 1, "devices": {kind: {"settings": settings}}}))


def test_tests_never_read_the_users_profile():
    assert not profile_file.location().exists()
    assert profile_file.location() == Path(os.environ["TCSOLVE_PROFILE"])


def test_the_profile_is_in_the_configuration_folder(monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.setenv("TCSOLVE_PROFILE", "")
    monkeypatch.setenv("XDG_CONFIG_HOME", "")
    assert profile_file.location() == Path("/home/someone/.config/tcsolve/profile.json")
    monkeypatch.setenv("XDG_CONFIG_HOME", "/settings")
    assert profile_file.location() == Path("/settings/tcsolve/profile.json")
    monkeypatch.setenv("TCSOLVE_PROFILE", "~/cluster.json")
    assert profile_file.location() == Path("/home/someone/cluster.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_1_sets_the_factorization(path, device, caplog, encoding):
    path.write_text(FORMAT_1.replace("KIND", named(device).kind()), encoding, newline="\r\n")
    a, b = normal(530, 530), normal(530)
    with caplog.at_level(logging.DEBUG, "tcsolve"):
        assert_contract(a, tcsolve.solve(a, b, precision="fp16x3", device=device), b)
    assert "block=48, leaf=16, lookahead=True" in caplog.text
    assert named(device).profile.latency == 800


@pytest.mark.parametrize(("fp64", "is_direct"), [(1e-5, False), (1e3, True)])
def test_auto_follows_the_measured_rates(path, device, fp64, is_direct):
    save(path, named(device).kind(), fp64=fp64, column=0.01)
    a, b = normal(520, 520), normal(520)  # too large for a GPU's short route
    x, report = tcsolve.solve_with_report(a, b, device=device)
    assert_contract(a, x, b)
    assert (report.attempts[0].precision == "fp64") == is_direct


def test_other_devices_and_unknown_settings_change_nothing(path, device):
    target = named(device)
    entries = {
        "another GPU": {"settings": {"block": -1}},
        target.kind(): {"settings": {"leaf": 8, "new": []}},
    }
    path.write_text(json.dumps({"format_version": 1, "devices": entries}))
    assert target.profile == replace(target.defaults, leaf=8)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not JSON"),
        (FORMAT_1.encode()[:90], "not JSON"),
        (b"\x93NUMPY\x01\x00\xff", "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b"[]", "format_version"),
        (b'{"format_version": 1, "devices": []}', "devices"),
        (b'{"format_version": 2, "devices": {}}', "format 2"),
        (b'{"format_version": 1, "devices": {"KIND": 5}}', "settings"),
        ({"block": 0}, '"block" must be a positive integer, not 0'),
        ({"leaf": 64.5}, '"leaf" must be'),
        ({"leaf": True}, '"leaf" must be'),
        ({"lookahead": "no"}, '"lookahead" must be true or false'),
        ({"own_leaf": 1}, '"own_leaf" must be true or false'),
        ({"room": 0.9}, '"room" must be a number from 0 to 0.5'),
        ({"int8": -1}, '"int8" must be a number from 0'),
        ({"fp64": 0}, '"fp64" must be a number'),
        ({"bandwidth": float("nan")}, '"bandwidth" must be a number'),
        ({"latency": 10**400}, '"latency" must be a number'),
        (None, "Is a directory"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_damaged_profile_is_named_once_and_the_defaults_apply(path, device, content, cause):
    target = named(device)
    if content is None:
        path.mkdir()
    elif isinstance(content, dict):
        save(path, target.kind(), **content)
    else:
        path.write_bytes(content.replace(b"KIND", target.kind().encode()))
    a, b = normal(20, 20), normal(20)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_contract(a, tcsolve.solve(a, b, precision="fp32", device=device), b)
    (warning,) = caught
    assert str(path) in str(warning.message)
    assert cause in str(warning.message)
    assert warning.filename == __file__
    assert target.profile == target.defaults
