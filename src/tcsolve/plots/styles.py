"""The styles of formats, ladders and refinement methods, which stay distinct in greyscale."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from tcsolve.precision import U
from tcsolve.studies.experiment import RUNG_SEPARATOR
from tcsolve.studies.extras import load_extra

GREY = "#666666"
SMALLEST_ERROR = U / 4  # smaller errors are drawn at this value, since zero has no logarithm
CROSS: dict[str, Any] = {"marker": "x", "color": "black", "markersize": 4.5, "linestyle": "none", "zorder": 4}
ARROW: dict[str, Any] = CROSS | {"marker": r"$\uparrow$", "markersize": 6, "markeredgewidth": 0.3}


class Style(NamedTuple):
    colour: str
    marker: str | tuple[int, int, int]  # Matplotlib's name, or a star as (points, 1, angle)
    dash: tuple[float, ...]  # the lengths of dashes and gaps, in line widths
    width: float = 1.0  # in points; a wider curve is drawn below narrower ones

    def line(self, fill: str = "full") -> dict[str, Any]:
        """Return the properties of a Matplotlib line."""
        is_star = isinstance(self.marker, tuple)
        face = "white" if fill == "none" else self.colour
        if is_star and fill != "none":  # a tint, since a star cannot be half filled or hide its first rung
            face = self.colour + "80" if fill == "full" else "0.75"
        return {
            "color": self.colour,
            "linewidth": self.width,
            "linestyle": (0, self.dash) if self.dash else "-",
            "marker": self.marker,
            "markersize": 7 if is_star else 2.5 + 1.5 * self.width,
            "markeredgewidth": 0.4 if is_star else 0.7,
            "fillstyle": "full" if fill == "none" else fill,
            "markerfacecolor": face,
            "markerfacecoloralt": "white",
            "zorder": 3 - self.width / 10,
        }

    def point(self, fill: str = "full") -> dict[str, Any]:
        return self._replace(width=1).line(fill) | {"linestyle": "none"}


# The curves of tf32 and fp16 often coincide, as do those of fp16x3 and fp32.
# The first of each pair is light and wide, so that it shows from under the second.
FORMATS = {
    "fp8": Style("#882255", "v", (1, 1)),
    "int8": Style("#999933", "<", (3, 1, 1, 1, 1, 1)),
    "fp16-sparse": Style("#56b4e9", ">", (1, 2.5)),
    "bf16": Style("#d55e00", "^", (4, 1.5, 1, 1.5)),
    "fp16": Style("#0060a8", "o", ()),
    "tf32": Style("#f0b030", "s", (2, 0.75), width=2),
    "fp16x3": Style("#dd8fbb", "D", (1, 0.5), width=2),
    "fp32": Style("#007a55", "P", (7, 1.5)),
    "fp64": Style("#000000", "d", (7, 1, 2, 1)),
}
_AUTO = Style("#555555", (5, 1, 0), (3, 3))
_STARS = (6, 1, 0), (4, 1, 0), (8, 1, 0), (4, 1, 45), (3, 1, 0), (3, 1, 60)
_FILLS = {"gmres": "full", "classical": "none", "gmres-ir": "left", "auto": "top", "none": "bottom"}


def styles_of(precisions: Iterable[str]) -> dict[str, Style]:
    """Return a style for each name. A ladder has the colour of its first rung, and a star of its own."""
    stars = itertools.cycle(_STARS)
    styles = {}
    for name in dict.fromkeys(precisions):
        first = FORMATS.get(name.partition(RUNG_SEPARATOR)[0], _AUTO)
        is_ladder = RUNG_SEPARATOR in name
        styles[name] = _AUTO._replace(colour=first.colour, marker=next(stars)) if is_ladder else first
    return styles


def fills_of(refinements: Iterable[str]) -> dict[str, str]:
    """Return the fill of each refinement method's markers. A single method has solid markers."""
    names = list(dict.fromkeys(refinements))
    return {name: _FILLS.get(name, "right") if len(names) > 1 else "full" for name in names}


def halo() -> list[Any]:
    """Return a white outline, which keeps a text or a line legible on top of others."""
    return [load_extra("matplotlib.patheffects").withStroke(linewidth=2, foreground="white")]


def key(label: str, **properties: Any) -> Any:
    """Return an entry of a legend. Without `properties` the entry is only text."""
    return load_extra("matplotlib.lines").Line2D([], [], label=label, **{"linestyle": "none"} | properties)


def method_keys(fills: dict[str, str]) -> list[Any]:
    """Return a legend entry for each refinement method, if there are several."""
    return [key(name, **Style(GREY, "h", ()).point(fill)) for name, fill in fills.items() if len(fills) > 1]


def symbol_keys(failed: bool, emulated: bool, climbed: bool, cause: str = "failed") -> list[Any]:
    """Return the legend entries that explain the cross, the dagger and the arrow, if these are drawn."""
    keys = key(cause, **CROSS), key("† emulated"), key("climbed", **ARROW)
    return list(itertools.compress(keys, [failed, emulated, climbed]))
