"""The timing plot: a bar for each solver of a benchmark, split into phases."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tcsolve.plots.data import benchmark_cases
from tcsolve.plots.layout import finish, font_size, label_rows, prepare_axes
from tcsolve.studies.extras import load_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Each phase has a colour and a hatch pattern. Adjacent phases also differ in lightness.
_PHASES = {"scale": ("#222222", ""), "factor": ("#4477aa", ""), "refine": ("#f6d98a", "/////")}
_OTHERS = ("#88ccaa", "....."), ("#cc6677", "xxxxx"), ("#ccddff", "\\" * 5), ("#aa4499", "|||||")
_NOT_SPLIT = "#cccccc", ""


def phases(
    benchmark: str | os.PathLike[str] | Mapping[str, Any],
    *,
    problem: str | None = None,
    matrix: str | None = None,
    n: int | None = None,
    ax: Axes | None = None,
    legend: bool = True,
) -> Axes:
    """Draw the time of each solver in a benchmark as a bar, split into phases.

    Grey is time that belongs to no phase, which is the whole bar if the solver reports no phases.
    A solver that failed has a cross instead of a bar.

    Parameters
    ----------
    benchmark : path or mapping
        The JSON file of a benchmark, or its parsed contents.
    problem : {"solve", "pos", "lstsq"}, optional
        Draw only this problem.
    matrix : str, optional
        Draw only this matrix.
    n : int, optional
        Draw only this order. The default is the largest order of each problem.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default a new figure is made.
    legend : bool
        Whether to draw a legend, which goes below the axes.

    Returns
    -------
    matplotlib.axes.Axes
    """
    cases = benchmark_cases(benchmark, problem=problem, matrix=matrix, n=n)
    results = [result for case in cases.values() for result in case]
    # A row is left free above each case, for its heading.
    y = np.arange(len(results)) + np.repeat(np.arange(len(cases)) + 1, [len(case) for case in cases.values()])
    seconds = np.array([result["seconds"] or 0.0 for result in results])
    unit, scale = ("s", 1.0) if seconds.max() >= 1 else ("ms", 1e3)
    totals = scale * seconds
    parts = [result.get("phases") or {} for result in results]

    ax = prepare_axes(ax, height=max(2.2, 1.2 + 0.28 * y[-1]))
    elapsed = np.zeros(len(results))
    others = itertools.cycle(_OTHERS)
    keys = []
    for name in dict.fromkeys(name for part in sorted(parts, key=len, reverse=True) for name in part):
        widths = scale * np.array([part.get(name, 0.0) for part in parts])
        keys.append(_draw_bars(ax, y, widths, elapsed, name, *(_PHASES.get(name) or next(others))))
        elapsed += widths
    keys.append(_draw_bars(ax, y, (totals - elapsed).clip(0), elapsed, "not split", *_NOT_SPLIT))

    ax.set(xlabel=f"time ({unit})", ylim=(y[-1] + 0.7, -0.6))
    ax.locator_params(axis="x", nbins="auto")
    ax.spines[["top", "right"]].set_visible(False)
    label_rows(ax, y, [result["solver"] for result in results])
    style: dict[str, Any] = {"transform": ax.get_yaxis_transform(), "va": "center"}
    for row, result, total in zip(y, results, totals, strict=True):
        ax.text(1.02, row, _note(result, total, unit), size=0.88 * font_size(ax), **style)
    for row, heading in zip(np.setdiff1d(np.arange(y[-1]), y), cases, strict=True):
        ax.text(0.02, row + 0.1, heading, size=0.88 * font_size(ax), style="italic", **style)
    return finish(ax, keys, legend)


def _draw_bars(ax: Axes, y: Any, widths: Any, left: Any, label: str, colour: str, hatch: str) -> Any:
    """Draw one phase of every solver, and return the legend entry of that phase."""
    style: dict[str, Any] = {"facecolor": colour, "hatch": hatch, "edgecolor": "#444444", "linewidth": 0}
    ax.barh(y, widths, left=left, label=label, **style)
    return load_extra("matplotlib.patches").Patch(label=label, **style)


def _note(result: Mapping[str, Any], total: float, unit: str) -> str:
    if result["seconds"] is None:
        return "× failed"
    return f"{total:.3g} {unit}, fell back" if result.get("fallback") else f"{total:.3g} {unit}"
