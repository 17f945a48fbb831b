"""The error plot: a row for each matrix, and a marker for each run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tcsolve.options import require_one_of
from tcsolve.plots.data import name_of_matrix, with_series
from tcsolve.plots.layout import finish, font_size, label_rows, prepare_axes, shifted
from tcsolve.plots.styles import (
    CROSS,
    GREY,
    SMALLEST_ERROR,
    fills_of,
    key,
    method_keys,
    styles_of,
    symbol_keys,
)
from tcsolve.precision import U
from tcsolve.studies.sweep import UNNAMED

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LARGEST_ERROR = 1e3


def errors(
    table: Any,
    kind: Literal["forward", "backward"] = "forward",
    *,
    ax: Axes | None = None,
    legend: bool = True,
) -> Axes:
    """Plot the errors of a study beside SciPy's, with a row for each matrix.

    SciPy's error is a black bar. A run that did not converge has a cross beside its marker. A run whose
    error is unknown, because it gave no solution or there is no reference solution, is drawn in the margin
    "n/a". Errors below u/4 or above 1000 are drawn at those limits.

    Parameters
    ----------
    table : pandas.DataFrame
        Rows of `tcsolve.study`.
    kind : {"forward", "backward"}
        Which error to plot.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default a new figure is made.
    legend : bool
        Whether to draw a legend, which goes below the axes.

    Returns
    -------
    matplotlib.axes.Axes
    """
    require_one_of("kind", kind, ["forward", "backward"])
    own, peer = f"{kind}_error", f"scipy_{kind}_error"
    table = with_series(table, "converged", own, peer)
    table[[own, peer]] = table[[own, peer]].astype(float).clip(SMALLEST_ERROR, _LARGEST_ERROR)
    table = table.assign(row=table.matrix.factorize()[0], x=table[own])
    matrices, count = table.drop_duplicates("row"), table.series.nunique()

    ax = prepare_axes(ax, height=1.5 + max(0.2 * count, len(matrices) * max(0.35, 0.09 * count)))
    ax.set(xscale="log", xlabel=f"{kind} error", xmargin=0.09, ylim=(len(matrices) - 0.5, -0.5))
    ax.update_datalim([(SMALLEST_ERROR, 0), (100 * U, 0)])
    ax.minorticks_off()
    ax.grid(axis="x", alpha=0.25, linewidth=0.5)
    names = [name_of_matrix(name) for name in matrices.matrix]
    label_rows(ax, matrices.row, [""] if names == [UNNAMED] else names)
    ax.vlines(matrices[peer], matrices.row - 0.45, matrices.row + 0.45, "black", linewidth=1, label="SciPy")
    for row in matrices.row[1::2]:
        ax.axhspan(row - 0.5, row + 0.5, color=GREY, alpha=0.1, linewidth=0)

    styles, fills = styles_of(table.precision), fills_of(table.refine)
    margin = shifted(ax, ax.get_yaxis_transform(), 10)  # x = 1 is just beyond the right edge of the axes
    for i, (label, runs) in enumerate(table.groupby("series", sort=False)):
        # Each series has its own height within a row, so that equal errors do not hide each other.
        runs = runs.assign(y=runs.row + 0.9 * ((i + 0.5) / count - 0.5))
        style = styles[runs.precision.iloc[0]].point(fills[runs.refine.iloc[0]])
        _draw_runs(ax, runs[runs.x.notna()], ax.transData, style | {"label": label})
        _draw_runs(ax, runs[runs.x.isna()].assign(x=1), margin, style | {"clip_on": False})
    if table.x.isna().any():
        ax.text(1, 0, "n/a", transform=shifted(ax, ax.transAxes, 7, -6), fontsize=font_size(ax), va="top")

    keys = [key(run.short, **styles[run.precision].point()) for run in table.itertuples()]
    keys += [*method_keys(fills), key("SciPy", marker="|", color="black")]
    keys += symbol_keys(not table.converged.all(), table.is_emulated.any(), climbed=False)
    return finish(ax, keys, legend)


def _draw_runs(ax: Axes, runs: Any, transform: Any, style: dict[str, Any]) -> None:
    """Draw a marker for each run, and a cross beside the marker of each run that failed."""
    if len(runs):
        ax.plot(*runs[["x", "y"]].to_numpy().T, transform=transform, **style)
    if len(failed := runs[np.logical_not(runs.converged)]):
        cross: dict[str, Any] = CROSS | {"markersize": 3, "markeredgewidth": 0.7, "clip_on": False}
        ax.plot(*failed[["x", "y"]].to_numpy().T, transform=shifted(ax, transform, 5.5), **cross)
