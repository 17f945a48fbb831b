"""The decisions of `tcsolve tune`, on times that the tests make up."""

import math
from dataclasses import replace

import pytest

from tcsolve.cli.tune import alternatives, payoff, timing
from tcsolve.device import named


def test_only_a_clear_win_displaces_the_default():
    assert alternatives.winner({256: 1.0, 128: 0.99, 512: 1.2}, 256) == 256
    assert alternatives.winner({256: 1.0, 128: 0.9, 64: 0.8}, 256) == 64
    assert alternatives.winner({128: 0.1}, 256) == 256  # time ran out before the default was timed


@pytest.mark.parametrize(
    ("speedups", "order"),
    [([0.5, 0.9, 1.3, 2], 1024), ([1.2, 0.9, 1.0, 2], 2048), ([1.2, 1.3, 1.01], None), ([2, 2], 256)],
)
def test_it_pays_only_from_an_order_beyond_which_it_always_did(speedups, order):
    found = [payoff.Comparison(256 << i, ["fp16"], 1.0, speedup) for i, speedup in enumerate(speedups)]
    assert payoff.pays_from(found) == order
    assert payoff.pays_from([each._replace(formats=["fp64"]) for each in found]) is None


def test_each_race_runs_its_settings_and_keeps_the_winner(device, monkeypatch):
    target, tried = named(device), []
    rows = [("leaf", (8, 16, 512)), ("block", (8, 16, 512)), ("lookahead", (False, True))]
    shows = {row.setting: row.shows for row in alternatives.ALTERNATIVES}
    small = [alternatives.Alternative(name, lambda _, v=values: v, shows[name]) for name, values in rows]
    solve = alternatives.solve

    def recording(*arguments, **options):
        solve(*arguments, **options)
        tried.append((target.profile.leaf, target.profile.block, target.profile.lookahead))

    def made_up_clock(call, wait):
        call()
        leaf, block, lookahead = tried[-1]
        return leaf + block + (0 if lookahead else 5), None

    monkeypatch.setattr(alternatives, "solve", recording)
    monkeypatch.setattr(alternatives, "ALTERNATIVES", small)
    monkeypatch.setattr(alternatives, "_REPEATS", 1)
    monkeypatch.setattr(timing, "timed", made_up_clock)
    before, start = target.profile, replace(target.defaults, leaf=16, block=16, lookahead=False)
    best, races = alternatives.best_settings(target, start, 128, math.inf)
    assert best == replace(start, leaf=8, block=8, lookahead=True)
    assert set(tried) == {(16, 16, False), (8, 16, False), (8, 8, False), (8, 8, True)}
    assert [(race.setting, race.failures) for race in races] == [(name, {}) for name, _ in rows]
    assert target.profile is before
