"""The convergence plot: the backward error of each run against the iteration."""

from __future__ import annotations

import statistics
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tcsolve.plots.data import Curve, curves_of
from tcsolve.plots.layout import finish, font_size, prepare_axes, shifted, width_of
from tcsolve.plots.styles import (
    ARROW,
    CROSS,
    GREY,
    SMALLEST_ERROR,
    fills_of,
    halo,
    key,
    method_keys,
    styles_of,
    symbol_keys,
)
from tcsolve.precision import U
from tcsolve.studies.extras import load_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TARGET_LINE: dict[str, Any] = {"color": GREY, "linestyle": "-", "linewidth": 0.6, "zorder": 1}
_NUMBER: dict[str, Any] = {"ha": "center", "va": "center", "zorder": 4.5, "clip_on": True}
_DOT: dict[str, Any] = {"marker": ".", "markersize": 3.5, "linestyle": "none"}
_LONG = 3  # times the median, from which a run would squeeze the others
_MARKERS_ACROSS = 12  # the number of markers on a curve that spans the axes


def convergence(source: Any, *, ax: Axes | None = None, legend: bool = True) -> Axes:
    """Plot the backward error after each iteration.

    A marker stands on an error that comes from the true residual. Within a GMRES cycle there is only
    GMRES's estimate, which gets a dot. If one run is far longer than most, the iterations are drawn on a
    scale that turns logarithmic.

    The grey line is the default tolerance, 4u. A run can converge slightly above that line, once its error
    no longer halves. A curve ends in a cross if the run failed, and in an arrow if its ladder climbed.
    The legend lists the causes of failure. A run that failed before its first iteration is drawn at 1.

    With several matrices, each curve carries the number of its matrix. With several refinement methods,
    the fill of the markers shows the method.

    Parameters
    ----------
    source : Report or pandas.DataFrame
        A report, whose attempts are drawn end to end, or rows of `tcsolve.study`, each of which is a curve.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default a new figure is made.
    legend : bool
        Whether to draw a legend, which goes below the axes.

    Returns
    -------
    matplotlib.axes.Axes
    """
    curves = curves_of(source)
    ax = prepare_axes(ax)
    styles = styles_of(curve.precision for curve in curves)
    fills = fills_of(curve.refine for curve in curves)
    last = max(4, *(curve.start + len(curve.history) for curve in curves))
    scale = _scale_iterations(ax, [len(curve.history) for curve in curves], last)
    lines = [_draw_curve(ax, c, styles[c.precision].line(fills[c.refine]), scale) for c in curves]

    ax.axhline(4 * U, **_TARGET_LINE)
    ax.update_datalim([(0, 1), (scale.inverse(1.04), 1)])  # the last cross or arrow needs room
    ax.autoscale_view(scaley=False)
    ax.set(yscale="log", ylim=(U / 30, 30), yticks=10.0 ** np.arange(-16, 1, 4), xlabel="iteration")
    ax.set_ylabel("componentwise backward error" if width_of(ax) > 250 else "backward error")
    ax.minorticks_off()
    ax.grid(axis="y", alpha=0.25, linewidth=0.5)

    keys = [key(curve.name, **styles[curve.precision].line()) for curve in curves]
    keys += [*method_keys(fills), key("4u", **_TARGET_LINE)]
    if any(len(curve.estimated) for curve in curves):
        keys.append(key("GMRES's estimate", color=GREY, **_DOT))
    causes = sorted({str(curve.status) for curve in curves if curve.has_failed})
    climbed = any(curve.has_climbed and not curve.has_failed for curve in curves)
    keys += symbol_keys(bool(causes), any(curve.is_emulated for curve in curves), climbed, ", ".join(causes))
    matrices = list(dict.fromkeys(curve.matrix for curve in curves))
    if len(matrices) > 1:
        _number_curves(ax, lines, [matrices.index(curve.matrix) + 1 for curve in curves], scale)
        keys += [key(f"{number}: {name}") for number, name in enumerate(matrices, 1)]
    return finish(ax, keys, legend)


class _Scale(NamedTuple):
    """The place of an iteration, from 0 to 1 at the `last`. It is linear up to about the `knee`."""

    last: int
    knee: float

    def forward(self, x: Any) -> Any:
        return np.arcsinh(x / self.knee) / np.arcsinh(self.last / self.knee)

    def inverse(self, place: Any) -> Any:
        return self.knee * np.sinh(place * np.arcsinh(self.last / self.knee))


def _scale_iterations(ax: Axes, lengths: list[int], last: int) -> _Scale:
    """Keep one long run from squeezing the others. Axes that an earlier plot has bent stay so."""
    usual = max(4, statistics.median_low([length for length in lengths if length] or [last]))
    if last <= _LONG * usual and ax.get_xscale() == "linear":
        ax.locator_params(axis="x", integer=True, nbins=6, steps=[1, 2, 5, 10])
        return _Scale(last, knee=1e3 * last)
    ax.set_xscale("asinh", linear_width=usual / 2)
    ticks = np.outer(10 ** np.arange(6), [1, 2, 5]).ravel()
    ax.xaxis.set_major_locator(load_extra("matplotlib.ticker").FixedLocator([0, *ticks[ticks > usual / 5]]))
    ax.xaxis.set_major_formatter("{x:.0f}")
    return _Scale(last, knee=usual / 2)


def _draw_curve(ax: Axes, curve: Curve, style: dict[str, Any], scale: _Scale) -> Any:
    """Draw one run, with dots on its estimates and markers on some of its true errors. Return the line."""
    earlier = [line for line in ax.lines if not str(line.get_label()).startswith("_")]
    transform = ax.transData
    if len(curve.history):
        steps, omega = curve.start + 1 + np.arange(len(curve.history)), np.array(curve.history, float)
    else:  # a run that fails at once leaves x = 0, whose backward error is 1
        steps, omega = np.array([curve.start]), np.array([1.0 if curve.has_failed else curve.error])
        # Runs without iterations would hide each other, so they are drawn side by side.
        neighbours = sum(np.array_equal(line.get_xdata(), steps) for line in earlier)
        transform = shifted(ax, transform, 13 * neighbours)
    omega = np.nan_to_num(omega, nan=1.0).clip(SMALLEST_ERROR, 1)

    # One marker in each interval is enough. The intervals of successive curves differ, in case they coincide.
    is_estimate = np.isin(steps - curve.start, curve.estimated)
    measured = np.flatnonzero(~is_estimate)
    intervals = np.floor(_MARKERS_ACROSS * scale.forward(steps[measured]) + 0.38 * len(earlier))
    marked = sorted({*measured[np.unique(intervals, return_index=True)[1]].tolist(), len(steps) - 1})
    label = f"{curve.label}: {curve.status}" if curve.has_failed else curve.label
    (line,) = ax.plot(steps, omega, label=label, transform=transform, markevery=marked, **style)
    if is_estimate.any():
        ax.plot(steps[is_estimate], omega[is_estimate], color=style["color"], zorder=style["zorder"], **_DOT)
    if curve.has_failed or curve.has_climbed:
        symbol = CROSS if curve.has_failed else ARROW
        ax.plot(steps[-1:], omega[-1:], transform=shifted(ax, transform, 6.5), **symbol)
    return line


def _number_curves(ax: Axes, lines: list[Any], numbers: list[int], scale: _Scale) -> None:
    """Write a number on each curve, at the point that is farthest from other curves and other numbers."""
    # Each curve is sampled at points x + iy, in units of the width of the axes.
    paths = []
    for steps, omega in (line.get_data() for line in lines):
        places = scale.forward(steps)
        x = np.linspace(places[0], places[-1], 40)[:-3]  # the end of a curve is left to its marker
        paths.append(x + 1j * np.interp(x, places, np.log10(omega)) / 30)
    style: dict[str, Any] = _NUMBER | {"fontsize": 0.8 * font_size(ax), "path_effects": halo()}
    written = [complex(np.inf)]
    for i, (line, path, number) in enumerate(zip(lines, paths, numbers, strict=True)):
        to_curves = abs(path[:, None] - np.concatenate(paths[:i] + paths[i + 1 :])).min(axis=1)
        to_numbers = abs(path[:, None] - np.array(written)).min(axis=1)
        written.append(path[(to_curves.clip(max=0.08) + to_numbers.clip(max=0.05)).argmax()])
        is_point = len(line.get_xdata()) == 1  # the number then goes below the marker
        place = scale.inverse(written[-1].real), 10 ** (30 * written[-1].imag)
        ax.text(*place, str(number), transform=shifted(ax, line.get_transform(), 0, -8 * is_point), **style)
