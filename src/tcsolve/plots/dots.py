"""The plot of errors: a row for each matrix, and a marker for each run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tcsolve.options import require_one_of
from tcsolve.plots.data import name_of_matrix, with_series
from tcsolve.plots.legend import finish, key, method_keys, note_keys
from tcsolve.plots.panel import (
    decades,
    lay_out,
    name_rows,
    note_size,
    panel,
    rightmost,
    shifted,
    size_of,
    type_size,
    wrap,
)
from tcsolve.plots.styles import CROSS, GREY, LEAST, MARKER_SIZE, fills_of, styles_of
from tcsolve.precision import U
from tcsolve.studies.sweep import UNNAMED

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST = 1e3
_LANES = 0.9  # the share of a row's height over which its runs are spread
_MARGIN = 20  # points at the right of the axes, for runs that have no error to plot


def errors(
    table: Any,
    kind: Literal["forward", "backward"] = "forward",
    *,
    ax: Axes | None = None,
    legend: bool = True,
) -> Axes:
    """Plot the errors of a study beside SciPy's, a row for each matrix.

    SciPy's error is a black bar, and a run that did not converge has a cross beside its marker. A run that
    has no error, for want of an answer or of an exact solution, stands in the margin "n/a". Errors below
    u/4 or above 1000 are drawn at those limits.

    Parameters
    ----------
    table : pandas.DataFrame
        Rows of `tcsolve.study`.
    kind : {"forward", "backward"}
        The error in x, or the backward error.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.
    legend : bool
        Draw a legend, inside the axes and above the data.

    Returns
    -------
    matplotlib.axes.Axes
    """
    require_one_of("kind", kind, ["forward", "backward"])
    own, peer = f"{kind}_error", f"scipy_{kind}_error"
    table = with_series(table, "converged", own, peer)
    table = table.assign(
        row=table.matrix.factorize()[0],
        error=table[own].astype(float).clip(LEAST, _MOST),
        peer=table[peer].astype(float).clip(LEAST, _MOST),
    )
    matrices = table.drop_duplicates("row")
    count = table.series.nunique()
    ax = panel(ax, height=1.5 + max(0.2 * count, len(matrices) * max(0.35, 0.09 * count)))
    ax.set(xscale="log", xlabel=f"{kind} error", xlim=(LEAST, _MOST), ylim=(len(matrices) - 0.5, -0.5))
    names = [name_of_matrix(name) for name in matrices.matrix]
    name_rows(ax, matrices.row, [""] if names == [UNNAMED] else names)
    ax.vlines(matrices.peer, matrices.row - 0.45, matrices.row + 0.45, "black", linewidth=1, label="SciPy")
    margin = _set_scale(ax, table)

    styles, fills = styles_of(table.precision), fills_of(table.refine)
    formats = table.drop_duplicates("precision")
    keys = [key(run.short, **styles[run.precision].point()) for run in formats.itertuples()]
    keys += method_keys(table.refine, styles)
    keys.append(key("SciPy", marker="|", color="black", linestyle="none", markersize=6))
    finish(ax, keys + note_keys(not table.converged.all(), table.is_emulated.any()), legend)

    # Each run has a lane of its own in its row. Markers shrink to fit that, as far as they stay legible.
    bottom, top = ax.get_ylim()
    lane = _LANES / count * size_of(ax)[1] / (bottom - top)
    scale = float(np.clip(lane / (MARKER_SIZE + 0.5), 0.65, 1))
    for i, (label, runs) in enumerate(table.groupby("series", sort=False)):
        runs = runs.assign(y=runs.row + _LANES * ((i + 0.5) / count - 0.5))
        look = styles[runs.precision.iloc[0]].point(fills[runs.refine.iloc[0]])
        known, unknown = runs[runs.error.notna()], runs[runs.error.isna()]
        _draw_runs(ax, known.assign(x=known.error), ax.transData, look | {"label": label}, scale)
        _draw_runs(ax, unknown.assign(x=1 - 0.68 * margin), ax.get_yaxis_transform(), look, scale)
    for row, runs in table.groupby("row"):
        if row % 2 == 1:
            ax.axhspan(row - 0.5, row + 0.5, color=GREY, alpha=0.1, linewidth=0)
        if runs[["error", "peer"]].isna().all(axis=None):
            _write_note(ax, row, "no exact solution" if kind == "forward" else "no answer", 1 - margin)
    return ax


def _set_scale(ax: Axes, table: Any) -> float:
    """Set the x axis. Return the share of its width that is the margin, if any run needs that."""
    largest = max(table[["error", "peer"]].fillna(0).to_numpy().max(), rightmost(ax), 100 * U)
    ax.set_xlim(LEAST, largest)
    ax.minorticks_off()
    lay_out(ax)
    width = max(size_of(ax)[0], 4 * _MARGIN)
    margin = _MARGIN if table.error.isna().any() else 0
    room = width - margin - 16  # less that for the outermost markers, and a cross
    per_point = (largest / LEAST) ** (1 / room)
    ax.set_xticks(decades(ax, LEAST, largest, room))
    ax.set_xlim(LEAST / per_point**5, largest * per_point ** (11 + margin))
    ends = -0.5, table.row.max() + 0.5  # a grid would run through the legend
    ax.vlines(ax.get_xticks(), *ends, color=GREY, alpha=0.15, linewidth=0.5, zorder=0)
    share = margin / width
    if margin:
        ax.plot([1 - share] * 2, ends, color=GREY, linewidth=0.6, transform=ax.get_yaxis_transform())
        place: dict[str, Any] = {"xycoords": "axes fraction", "textcoords": "offset points", "va": "top"}
        ax.annotate("n/a", (1 - share / 2, 0), (0, -6), ha="center", fontsize=type_size(ax), **place)
    return share


def _draw_runs(ax: Axes, runs: Any, transform: Any, look: dict[str, Any], scale: float) -> None:
    sized: dict[str, Any] = look | {"markersize": scale * look["markersize"], "zorder": 3}
    ax.plot(runs.x.to_numpy(), runs.y.to_numpy(), transform=transform, **sized)
    failed = runs[np.logical_not(runs.converged)]
    if len(failed):
        small: dict[str, Any] = CROSS | {"markersize": 3.5 * scale, "markeredgewidth": 0.8 * scale}
        ax.plot(failed.x.to_numpy(), failed.y.to_numpy(), transform=shifted(ax, transform, 5.5), **small)


def _write_note(ax: Axes, row: int, note: str, share: float) -> None:
    """Write across the first `share` of a row."""
    place: dict[str, Any] = {"transform": ax.get_yaxis_transform(), "ha": "center", "va": "center"}
    text = ax.text(share / 2, row, note, color=GREY, fontsize=note_size(ax), **place)
    wrap(ax, text, 0.9 * share * size_of(ax)[0])
