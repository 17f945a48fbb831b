"""The axes, font size and legend of a plot. Lengths are in points, and Matplotlib sets the margins."""

from __future__ import annotations

import math
import textwrap
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tcsolve.plots.styles import key
from tcsolve.studies.extras import load_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SPACING = {"borderpad": 0, "labelspacing": 0.2, "columnspacing": 0.6, "handletextpad": 0.3}  # in font sizes


def prepare_axes(ax: Axes | None, height: float = 4.0) -> Axes:
    """Set the fonts of `ax` and return it. If `ax` is None, make a figure of this height in inches."""
    if ax is None:
        pyplot = load_extra("matplotlib.pyplot")
        ax = cast("Axes", pyplot.subplots(figsize=(7.5, height), layout="constrained")[1])
    ax.tick_params(labelsize=font_size(ax), length=2.5, pad=2)
    for axis in ax.xaxis, ax.yaxis:
        axis.label.set_fontsize(font_size(ax))
    return ax


def width_of(ax: Axes) -> float:
    """Return the width of the axes before layout, which does not depend on what has been drawn so far."""
    cell = ax.get_subplotspec()
    box = ax.get_position() if cell is None else cell.get_position(cast(Any, ax.figure))
    return float(box.width * ax.figure.bbox.width * 72 / ax.figure.dpi)


def font_size(ax: Axes) -> float:
    """Return Matplotlib's font size, reduced for narrow axes: to 8 points in a column of a journal."""
    return float(min(load_extra("matplotlib").rcParams["font.size"], max(7, width_of(ax) // 23)))


def shifted(ax: Axes, transform: Any, x: float, y: float = 0) -> Any:
    """Return `transform`, followed by a translation by (x, y)."""
    return load_extra("matplotlib.transforms").offset_copy(transform, ax.figure, x, y, units="points")


def wrapped(ax: Axes, text: str, share: float) -> str:
    """Break `text` into lines of about this `share` of the axes' width. Mathtext cannot be broken."""
    letters = max(16, round(share * width_of(ax) / (0.5 * font_size(ax))))
    text = text.replace(" = ", "\N{NO-BREAK SPACE}=\N{NO-BREAK SPACE}")
    return text if "$" in text else textwrap.fill(text, letters, break_long_words=False)


def label_rows(ax: Axes, rows: Any, names: list[str]) -> None:
    ax.set_yticks(list(rows), [wrapped(ax, name, 0.28) for name in names])
    ax.tick_params(axis="y", length=0, labelsize=0.9 * font_size(ax))


def finish(ax: Axes, keys: list[Any], legend: bool) -> Axes:
    """Draw a legend of `keys` if `legend` is true, make room for it and for the labels, and return `ax`."""
    if not isinstance(legend, bool | np.bool_):
        raise TypeError(f"legend must be True or False, not {legend!r}")
    figure: Any = ax.figure.figure  # the whole figure, even if the axes belong to a subfigure
    engines = load_extra("matplotlib.layout_engine")
    has_engine = not isinstance(figure.get_layout_engine(), engines.PlaceHolderLayoutEngine | None)
    is_plain_grid = not figure.subfigs and all(map(_is_in_grid, figure.axes))
    if legend:
        is_fixed = ax.get_subplotspec() is None if has_engine else not is_plain_grid
        _draw_legend(ax, keys, is_fixed)
    if is_plain_grid and not has_engine:
        # Installing an engine would disable the user's `subplots_adjust`, so the margins are set only once.
        top = figure.subplotpars.top
        engines.TightLayoutEngine(pad=0.6, h_pad=2.5).execute(figure)
        figure.subplots_adjust(top=min(top, figure.subplotpars.top))  # keeps the room for a later title
    return ax


def _is_in_grid(ax: Any) -> bool:
    """Return whether the axes lie in a grid whose margins the user has not fixed."""
    cell = ax.get_subplotspec()
    return bool(cell) and not cell.get_topmost_subplotspec().get_gridspec().locally_modified_subplot_params()


def _draw_legend(ax: Axes, keys: list[Any], is_fixed: bool) -> None:
    """Add `keys` to those of any earlier legend, below the axes, in the fewest rows that fit their width."""
    earlier = previous.legend_handles if (previous := ax.get_legend()) else []
    keys = list({handle.get_label(): handle for handle in [*earlier, *keys] if handle}.values())
    most = max(12, int(width_of(ax) / 13))  # a longer legend would leave the axes no height
    if len(keys) > most:
        keys[most - 1 :] = [key(f"and {len(keys) - most + 1} more")]
    labels = [wrapped(ax, handle.get_label(), 0.4) for handle in keys]
    depth = (ax.bbox.y0 - (ax.xaxis.get_tightbbox() or ax.bbox).y0) * 72 / ax.figure.dpi  # of the x labels
    size, below_label = 0.86 * font_size(ax), shifted(ax, ax.transAxes, 0, -depth - 0.4 * font_size(ax))
    place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": below_label}
    options: dict[str, Any] = {"fontsize": size, "frameon": False, **place, **_SPACING}
    for rows in range(1, len(keys) + 1):
        legend = ax.legend(keys, labels, ncols=math.ceil(len(keys) / rows), **options)
        if (box := legend.get_window_extent()).width * 72 / ax.figure.dpi <= width_of(ax):
            break
    if is_fixed and not earlier:  # no engine will make room, so the axes shrink, as for a colorbar
        share = min(0.5, (box.height + size * ax.figure.dpi / 72) / ax.bbox.height)
        ax.set_position(ax.get_position().shrunk(1, 1 - share).anchored("N", container=ax.get_position()))
