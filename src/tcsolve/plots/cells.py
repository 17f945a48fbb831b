"""The iteration map: a cell for each condition number and precision."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from tcsolve.arrays import Array
from tcsolve.plots.data import with_series
from tcsolve.plots.layout import finish, font_size, label_rows, prepare_axes, width_of
from tcsolve.plots.styles import halo, key, symbol_keys
from tcsolve.precision import PRECISIONS, U
from tcsolve.report import Status
from tcsolve.studies.extras import load_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Cells darken as the count grows, but stay light enough for black digits, even in greyscale.
_FEW, _MANY = "#f1f7e0", "#6db3d6"
_FAILURES = {
    "× breakdown": (Status.BREAKDOWN, "singular", "not-positive-definite"),
    "> out of iterations": (Status.MAXITER, Status.TOO_SLOW),
    "~ stalled or diverged": (Status.STAGNATED, Status.DIVERGED),
}
_LIMITS = (  # the label, the line style, and the bound on κ u_f
    (r"IR limit, $1/u_f$", "-", 1.0),
    (r"GMRES-IR limit, $u^{-1/2}/u_f$", "--", U**-0.5),
)


def iteration_map(table: Any, *, ax: Axes | None = None, legend: bool = True) -> Axes:
    """Draw a study's iteration counts by condition number and precision, with the theoretical limits.

    A white cell is a run that did not converge: × if its factorization broke down, > if its iterations ran
    out, ~ if its error stalled or grew, and ? for any other cause. An arrow marks a ladder that climbed.

    The lines are the limits of Carson and Higham: κ = 1/u_f for classical iterative refinement (IR), and
    κ = 1/(u_f √u) for GMRES-IR. Here u_f and u are the unit roundoffs of the factors and of FP64.
    Both limits omit constants, and the second assumes unlimited iterations and products in extra precision.
    A run can therefore fail before a line or converge beyond it. No limit is drawn for a ladder.

    Parameters
    ----------
    table : pandas.DataFrame
        Rows of `tcsolve.study` for one family of matrices, whose condition numbers differ.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default a new figure is made.
    legend : bool
        Whether to draw a legend, which goes below the axes.

    Returns
    -------
    matplotlib.axes.Axes
    """
    table = with_series(table, "cond", "converged", "iterations", "status")
    if not np.isfinite(table.cond).all():
        raise ValueError("a singular matrix has no place on the map; select rows whose cond is finite")
    table = table.assign(decade=np.log10(table.cond).round(1))
    if (twice := table.duplicated(["series", "decade"])).any():
        raise ValueError(
            f"a cell of the map holds one run, but several have cond near {table.cond[twice].iloc[0]:.1e}; "
            "select the rows of one family of matrices"
        )
    rows = table.drop_duplicates("series")
    counts = table.assign(count=table.iterations.astype(float).where(table.converged))
    grid = counts.pivot(index="series", columns="decade", values="count").loc[rows.series]
    exponents = grid.columns.to_numpy()
    edges = 10.0 ** _edges(exponents)

    ax = prepare_axes(ax, height=1.2 + 0.42 * len(rows))
    colours = load_extra("matplotlib.colors")
    mesh = ax.pcolormesh(
        edges,
        np.arange(len(rows) + 1) - 0.5,
        grid.to_numpy(),
        norm=colours.LogNorm(1, max(100, counts["count"].fillna(1).max()), clip=True),
        cmap=colours.LinearSegmentedColormap.from_list("iterations", [_FEW, _MANY]),
        edgecolors="white",
        linewidth=0.5,
    )
    ax.set(xscale="log", xlim=edges[[0, -1]], ylim=(len(rows) - 0.5, -0.5))
    ax.set_xlabel(r"condition number $\kappa_2$")
    cell_width = width_of(ax) * np.diff(np.log(edges)).min() / np.ptp(np.log(edges))  # of the narrowest
    if (exponents % 1 == 0).all():
        ax.set_xticks(10.0 ** exponents[:: math.ceil(2.9 * font_size(ax) / cell_width)])
        ax.minorticks_off()
    has_methods = table.refine.nunique() > 1
    names = [f"{row.short}, {row.refine}" if has_methods else row.short for row in rows.itertuples()]
    label_rows(ax, range(len(rows)), names)
    _write_counts(ax, counts, grid, mesh, cell_width)

    keys = [*_draw_limits(ax, list(rows.precision), edges), key("iterations", marker="s", color=_MANY)]
    has_climb = (table.has_climbed & table.converged).any()
    keys += map(key, sorted({_describe_failure(status) for status in table.status[~table.converged]}))
    keys += symbol_keys(False, table.is_emulated.any(), has_climb)
    return finish(ax, keys, legend)


def _describe_failure(status: str) -> str:
    """Return a legend's entry, whose first character marks the cell."""
    return next((entry for entry, statuses in _FAILURES.items() if status in statuses), "? other failure")


def _edges(centres: Array) -> Array:
    """Return the edges of the cells around `centres`, which are in ascending order."""
    gaps = np.diff(centres) if len(centres) > 1 else np.ones(1)
    return np.concatenate([centres[:1] - gaps[0] / 2, centres[:-1] + gaps / 2, centres[-1:] + gaps[-1] / 2])


def _write_counts(ax: Axes, counts: Any, grid: Any, mesh: Any, cell_width: float) -> None:
    """Write each count at its own condition number, in a font that fits the narrowest cell."""
    digits = len(f"{counts['count'].fillna(1).max():.0f}") + counts.has_climbed.any()
    size = np.clip(cell_width / (0.7 * digits), 4, max(4, 0.88 * font_size(ax)))
    # Counts whose condition numbers are too close to share a line are staggered vertically.
    gaps = np.diff(grid.columns) * width_of(ax) / np.ptp(np.log10(ax.get_xlim()))
    stagger = 0.24 if (gaps < 0.6 * digits * size).any() else 0
    for run in counts.itertuples():
        column, row = grid.columns.get_loc(run.decade), grid.index.get_loc(run.series)
        text = (
            f"{run.count:.0f}{'↑' * run.has_climbed}" if run.converged else _describe_failure(run.status)[0]
        )
        fill = mesh.to_rgba(run.count) if run.converged else "white"
        box = {"facecolor": fill, "linewidth": 0, "pad": 0.3}  # hides a limit line that crosses the digits
        place = 10**run.decade, row + stagger * (-1) ** column
        ax.text(*place, text, color="black", fontsize=size, ha="center", va="center_baseline", bbox=box)


def _draw_limits(ax: Axes, precisions: list[str], edges: Array) -> list[Any]:
    """Draw each limit that crosses the map as a staircase over the rows. Return their legend entries."""
    roundoffs = np.array([PRECISIONS[name].roundoff if name in PRECISIONS else np.nan for name in precisions])
    heights = (np.arange(len(precisions))[:, None] + [-0.5, 0.5]).ravel()
    keys = []
    for label, dash, bound in _LIMITS:
        limits = np.minimum(bound / roundoffs, 1 / U)
        if ((edges[0] < limits) & (limits < edges[-1])).any():
            style: dict[str, Any] = {"linestyle": dash, "color": "#b2182b", "linewidth": 1}
            ax.plot(limits.repeat(2), heights, label=f"theory, {label}", path_effects=halo(), **style)
            keys.append(key(label, **style))
    return keys
