"""The plots show the data that they are given, and fit their figures without clipping or overlap."""

import io
import itertools
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import spectrum

import tcsolve
from tcsolve import gallery, plots
from tcsolve.precision import PRECISIONS
from tcsolve.refinement import loop

plt = pytest.importorskip("matplotlib.pyplot")
pandas = pytest.importorskip("pandas")

COLUMN, ROW = (3.4, 2.6), (7, 2.4)
FIVE = ["bf16", "fp16", "tf32", "fp16x3", "fp32"]
LAYOUTS = [None, "constrained", "tight", "tight_layout()"]


@pytest.fixture(autouse=True)
def figures_render():
    plt.switch_backend("agg")
    yield
    try:
        for number in plt.get_fignums():
            plt.figure(number).canvas.draw()
    finally:
        plt.close("all")


@pytest.fixture(scope="module")
def table():
    matrices = {decade: spectrum(64, "geometric", 10.0**decade) for decade in (6, 1)}
    return tcsolve.study(matrices, ["bf16", "fp32"], maxiter=20, device="cpu", progress=False)


@pytest.fixture(scope="module")
def five_by_five():
    matrices = {
        "Gaussian": gallery.gaussian(64),
        "badly scaled": gallery.badly_scaled(64),
        "a geometric spectrum, κ = 1e6": spectrum(64, "geometric", 1e6),
        ("positive", 100): spectrum(64, "arithmetic", 100, positive=True),
        "zero": np.zeros((3, 3)),
    }
    return tcsolve.study(matrices, FIVE, maxiter=20, device="cpu", progress=False)


@pytest.fixture(scope="module")
def drawings(five_by_five):
    """Each plot, as a function of `ax` and `legend`."""
    family = {decade: spectrum(32, "clustered", 10.0**decade) for decade in range(1, 12, 2)}
    for_map = tcsolve.study(family, FIVE, maxiter=20, device="cpu", progress=False)
    return {
        "convergence": lambda **options: plots.convergence(five_by_five[10:15], **options),
        "25 curves": lambda **options: plots.convergence(five_by_five, **options),
        "errors": lambda **options: plots.errors(five_by_five, **options),
        "map": lambda **options: plots.iteration_map(for_map, **options),
        "phases": lambda **options: plots.phases(benchmark(), **options),
    }


def benchmark(**changes):
    case = {"problem": "solve", "matrix": "gaussian", "n": 100}
    results = [
        case
        | {"solver": "ours", "seconds": 3.0, "phases": {"factor": 2.0, "refine": 0.75}, "fallback": True},
        case | {"solver": "peer", "seconds": 5.0, "phases": {}, "fallback": None},
        case | {"solver": "small", "seconds": 0.25, "phases": {}, "n": 10},
    ]
    return {"format_version": 1, "machine": {}, "results": results} | changes


def lines(ax):
    return {line.get_label(): line for line in ax.lines}


def texts(artists):
    return [text.get_text() for text in artists]


def crosses(ax):
    """Where failures are marked, in pixels."""
    return [point for line in ax.lines if line.get_marker() == "x" for point in pixels(line)]


def pixels(line):
    return line.get_transform().transform(line.get_xydata())


def look(line):
    return line.get_color(), line.get_marker()


def holds(outer, inner):
    return all(outer.padded(0.5).contains(*corner) for corner in inner.corners())


def draw_panels(draws, size, layout, **options):
    is_late = layout == "tight_layout()"
    figure, axes = plt.subplots(
        1, len(draws), figsize=size, layout=None if is_late else layout, squeeze=False, **options
    )
    for ax, draw in zip(axes[0], draws, strict=True):
        draw(ax=ax).set_title("(a)")
    if is_late:
        figure.tight_layout()
    figure.canvas.draw()
    return figure, axes[0]


def check_panel(ax):
    """Nothing is clipped, labels do not overlap, and the legend lies below the axes and their label."""
    legend = ax.get_legend().get_window_extent()
    assert holds(ax.figure.bbox, ax.get_tightbbox()) and holds(ax.figure.bbox, legend)
    assert legend.y1 <= ax.xaxis.label.get_window_extent().y0
    assert ax.yaxis.label.get_window_extent().y1 <= ax.figure.bbox.y1
    assert min(text.get_fontsize() for text in ax.get_legend().texts) >= 6
    for labels in ax.get_xticklabels(), ax.get_yticklabels():
        boxes = [label.get_window_extent().padded(-2) for label in labels]
        assert not any(first.overlaps(second) for first, second in itertools.pairwise(boxes))


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *itertools.product(["convergence", "errors"], LAYOUTS),
        *itertools.product(["25 curves", "map", "phases"], LAYOUTS[:2]),
    ],
)
def test_each_plot_fits_a_column(drawings, name, layout):
    figure, (ax,) = draw_panels([drawings[name]], COLUMN, layout)
    check_panel(ax)
    assert ax.bbox.width >= 0.5 * figure.bbox.width
    assert not any(text.endswith("more") for text in texts(ax.get_legend().texts))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_three_panels_keep_apart(drawings, layout):
    _, axes = draw_panels([drawings[name] for name in ("convergence", "map", "errors")], ROW, layout)
    for ax in axes:
        check_panel(ax)
    assert all(a.get_tightbbox().x1 <= b.get_tightbbox().x0 for a, b in itertools.pairwise(axes))


@pytest.mark.parametrize("name", ["convergence", "errors"])
def test_one_legend_serves_panels_that_share_y(drawings, name):
    def without(ax):
        return drawings[name](ax=ax, legend=False)

    _, axes = draw_panels([drawings[name], without, without], ROW, "constrained", sharey=True)
    check_panel(axes[0])
    assert axes[1].get_legend() is axes[2].get_legend() is None


@pytest.mark.parametrize("name", ["convergence", "errors", "map", "phases"])
def test_the_legend_can_be_turned_off(drawings, name):
    assert drawings[name](legend=False).get_legend() is None


def test_axes_that_were_placed_by_hand_make_room_for_the_legend(drawings):
    ax = plt.figure(figsize=COLUMN).add_axes((0.3, 0.15, 0.55, 0.8))
    check_panel(drawings["errors"](ax=ax))
    box = ax.get_position()
    assert (box.x0, box.x1, box.y1) == pytest.approx((0.3, 0.85, 0.95))


@pytest.mark.parametrize("grid", [{}, {"left": 0.2, "bottom": 0.2, "wspace": 0.8}])
def test_a_figure_without_an_engine_can_still_be_adjusted(drawings, grid):
    figure, (left, right) = plt.subplots(1, 2, figsize=(7, 3), gridspec_kw=grid)
    figure.colorbar(left.imshow(np.eye(3)))
    check_panel(drawings["convergence"](ax=right))
    figure.subplots_adjust(right=0.8)
    assert right.get_position().x1 == pytest.approx(0.8)


def test_subfigures_and_vector_files(drawings):
    figure = plt.figure(figsize=ROW, layout="constrained")
    axes = [drawings["convergence"](ax=part.subplots()) for part in figure.subfigures(1, 2)]
    for kind in "pdf", "svg", "png":
        figure.savefig(io.BytesIO(), format=kind)
    for ax in axes:
        check_panel(ax)


def test_a_legend_of_too_many_keys_is_cut_short(table):
    many = pandas.concat([table[3:].assign(matrix=f"matrix number {i}") for i in range(40)])
    _, (ax,) = draw_panels([lambda ax: plots.convergence(many, ax=ax)], COLUMN, None)
    check_panel(ax)
    assert texts(ax.get_legend().texts)[-1].endswith("more")


def test_each_format_has_a_look_of_its_own_everywhere(table):
    names = list(dict.fromkeys([*PRECISIONS, "int8", "fp16-sparse", "auto", "fp16>fp32", "fp16>fp64"]))
    runs = pandas.concat([table[3:].assign(precision=name, device=None) for name in names])
    curves, dots = lines(plots.convergence(runs)), lines(plots.errors(runs[::-1]))
    formats = names[:-3]
    assert all(look(curves[name]) == look(dots[name]) for name in formats)
    assert look(lines(plots.convergence(runs[runs.precision == "tf32"]))["tf32"]) == look(curves["tf32"])
    assert len({curves[name].get_marker() for name in names}) == len(names)
    assert len({curves[name].get_color() for name in formats}) == len(formats)
    assert len({plots.styles.FORMATS[name].dash for name in formats}) == len(formats)
    assert curves["fp16>fp32"].get_color() == curves["fp16"].get_color()


def test_matrices_are_numbered_and_formats_keep_their_colours(five_by_five):
    ax = plots.convergence(five_by_five)
    curves = [line for label, line in lines(ax).items() if any(name in label for name in FIVE)]
    assert [look(line) for line in curves] == 5 * [look(line) for line in curves[:5]]
    assert texts(ax.texts) == [str(1 + i // 5) for i in range(25)]
    assert texts(ax.get_legend().texts)[-2:] == ["4: positive, 100", "5: zero"]


def test_methods_differ_in_fill(table):
    methods = ["auto", "gmres", "gmres-ir", "classical", "none"]
    drawn = lines(plots.convergence(pandas.concat([table[3:].assign(refine=name) for name in methods])))
    curves = [drawn[f"fp32, {name}"] for name in methods]
    assert len({(line.get_fillstyle(), line.get_markerfacecolor()) for line in curves}) == 5


@pytest.mark.parametrize("pair", [("fp16", "tf32"), ("tf32", "fp16"), ("fp16x3", "fp32")])
def test_curves_that_coincide_both_show_in_grey(table, pair):
    runs = [table[3:].assign(precision=name, history=[(1e-3, 1e-7, 1e-11, 1e-16)]) for name in pair]
    figure, ax = plt.subplots(figsize=COLUMN, dpi=200)
    drawn = lines(plots.convergence(pandas.concat(runs), ax=ax, legend=False))

    def grey(*shown):
        for name in pair:
            drawn[name].set_visible(name in shown)
        figure.canvas.draw()
        return np.asarray(figure.canvas.buffer_rgba())[..., :3] @ [0.3, 0.59, 0.11]

    for one, other in itertools.permutations(pair):
        # Beside the other, a curve changes at least half as many pixels as it does alone.
        assert (abs(grey(*pair) - grey(other)) > 30).sum() > (abs(grey(one) - grey()) > 30).sum() / 2


@pytest.mark.parametrize("draw", [plots.convergence, plots.errors, lambda t: plots.errors(t, "backward")])
def test_every_breakdown_shows(draw):
    a = spectrum(100, "geometric", 1e12, positive=True)
    table = tcsolve.study(a, ["bf16", "fp16", "tf32", "fp64"], assume_a="pos", device="cpu", progress=False)
    assert table.status.tolist() == ["breakdown"] * 3 + ["converged"]
    ax = draw(table)
    ax.figure.canvas.draw()
    marks = crosses(ax)
    assert len(marks) == 3 and all(ax.figure.bbox.contains(*mark) for mark in marks)
    assert all(np.linalg.norm(one - other) > 5 for one, other in itertools.combinations(marks, 2))


def test_a_history_that_is_not_finite_still_ends_in_a_cross(table):
    ax = plots.convergence(table[:1].assign(history=[(1e-3, np.inf, np.nan)]))
    (mark,) = crosses(ax)
    assert ax.bbox.contains(*mark)


def test_a_ladder_is_named_by_its_rungs():
    a = spectrum(64, "geometric", 1e6)
    table = tcsolve.study(a, [("bf16", "fp32")], maxiter=20, device="cpu", progress=False)
    for draw in plots.convergence, plots.errors:
        assert texts(draw(table).get_legend().texts)[0] == "bf16→fp32†"
    assert texts(plots.iteration_map(table).get_yticklabels()) == ["bf16→fp32†"]


def test_convergence_draws_a_ladder_end_to_end():
    a = spectrum(100, "geometric", 1e6)
    report = tcsolve.solve_with_report(a, np.ones(100), precision=("bf16", "fp32"), device="cpu")[1]
    drawn = lines(plots.convergence(report))
    first, second = drawn[f"bf16 (emulated) lu: {report.attempts[0].status}"], drawn["fp32 lu"]
    assert_array_equal([*first.get_xdata(), *second.get_xdata()], 1 + np.arange(report.iterations))
    assert_array_equal(second.get_ydata(), report.attempts[1].history)


def test_convergence_adds_to_given_axes(table):
    ax = plt.subplots()[1]
    for name in 1, 6:
        assert plots.convergence(table[table.matrix == name], ax=ax) is ax
    keys = ["bf16†", "fp32", "4u", "GMRES's estimate", "† emulated", table.status[0]]
    assert texts(ax.get_legend().texts) == keys
    assert_array_equal(lines(ax)["fp32"].get_ydata(), table.history[1])


def test_estimates_get_dots_and_true_residuals_get_markers(monkeypatch):
    measured, measure = [], loop._Loop._update_errors
    monkeypatch.setattr(
        loop._Loop, "_update_errors", lambda *a: measured.append(len(a[0].history)) or measure(*a)
    )
    a = spectrum(64, "geometric", 1e3)
    report = tcsolve.solve_with_report(a, np.ones(64), precision="bf16", device="cpu")[1]
    (attempt,) = report.attempts
    true = sorted(set(range(1, attempt.iterations + 1)) - set(attempt.estimated))
    assert true == sorted(set(measured[: len(true)])) and true[-1] == attempt.iterations > len(true)
    table = tcsolve.study(a, "bf16", b=np.ones(64), device="cpu", progress=False)
    for source in report, table:
        ax = plots.convergence(source)
        curve, dots = ax.lines[:2]
        assert dots.get_xdata().tolist() == list(attempt.estimated)
        assert {1, true[-1]} <= set(curve.get_xdata()[curve.get_markevery()]) <= set(true)
        assert "GMRES's estimate" in texts(ax.get_legend().texts)
    assert all(line.get_marker() != "." for line in plots.convergence(table.drop(columns="estimated")).lines)


def test_a_long_run_leaves_room_for_the_others(table):
    runs = table.assign(
        history=[tuple(np.geomspace(1e-3, 1e-16, n)) for n in (100, 5, 5, 6)], estimated=[()] * 4
    )
    ax = plots.convergence(runs)
    ax.figure.canvas.draw()
    first, fifth = ax.transData.transform([(1, 1), (5, 1)])[:, 0]
    assert fifth - first > 0.2 * ax.bbox.width
    assert plots.convergence(runs[1:]).get_xscale() == "linear"


def test_the_map_tells_the_failures_apart(table):
    ax = plots.iteration_map(
        table.assign(converged=False, status=["breakdown", "maxiter", "diverged", "error"])
    )
    assert texts(ax.texts) == ["×", ">", "~", "?"]
    assert {"× breakdown", "> out of iterations"} <= set(texts(ax.get_legend().texts))


def test_the_map_sorts_by_condition_and_marks_failures(table):
    ax = plots.iteration_map(table)
    counts = table.iterations.tolist()
    assert ax.collections[0].get_array().tolist() == [[counts[2], None], [counts[3], counts[1]]]
    assert texts(ax.texts)[0] in ">~" and texts(ax.texts)[1:] == [*map(str, counts[1:])]
    assert texts(ax.get_yticklabels()) == ["bf16†", "fp32"]
    (limit,) = ax.lines
    assert limit.get_label().startswith("theory")
    assert_array_equal(limit.get_xdata(), [2**8, 2**8, 2**24, 2**24])


@pytest.mark.parametrize("kind", ["forward", "backward"])
def test_errors_stand_beside_scipy(table, kind):
    ax = plots.errors(table, kind)
    runs = table[table.precision == "fp32"]
    assert_allclose(lines(ax)["fp32"].get_xdata(), runs[f"{kind}_error"])
    assert_allclose([bar[0, 0] for bar in ax.collections[0].get_segments()], runs[f"scipy_{kind}_error"])
    assert "failed" in texts(ax.get_legend().texts)


def test_runs_without_errors_still_plot():
    table = tcsolve.study(np.zeros((2, 2)), "fp16", progress=False)
    assert texts(plots.errors(table).texts) == ["n/a"]
    assert "fp16: singular" in lines(plots.convergence(table))
    with pytest.raises(ValueError, match="singular matrix has no place"):
        plots.iteration_map(table)


def test_the_advised_way_to_keep_a_table_loses_no_bit(table, tmp_path):
    table.to_csv(tmp_path / "study.csv")
    with pytest.raises(ValueError, match=r"holds text.* to_pickle and pandas\.read_pickle"):
        plots.convergence(pandas.read_csv(tmp_path / "study.csv"))
    table.to_pickle(tmp_path / "study.pkl")
    kept = pandas.read_pickle(tmp_path / "study.pkl")
    pandas.testing.assert_frame_equal(kept, table, check_exact=True)
    for ours, theirs in zip(plots.convergence(kept).lines, plots.convergence(table).lines, strict=True):
        assert_array_equal(ours.get_ydata(), theirs.get_ydata())


def test_phases_add_up_to_each_time(tmp_path):
    path = tmp_path / "results.json"
    path.write_text(json.dumps(benchmark()))
    ax = plots.phases(path)
    widths = {bars.get_label(): [bar.get_width() for bar in bars] for bars in ax.containers}
    assert widths == {"factor": [2, 0], "refine": [0.75, 0], "not split": [0.25, 5]}
    assert texts(ax.texts) == ["3 s, fell back", "5 s", "solve, gaussian, n = 100"]
    assert "250 ms" in texts(plots.phases(benchmark(), n=10).texts)


def test_phases_show_a_solver_that_failed():
    failure = {"problem": "solve", "matrix": "gaussian", "n": 100, "solver": "third", "error": "no memory"}
    ax = plots.phases(benchmark(failures=[failure, failure | {"n": 10}]))
    assert texts(ax.get_yticklabels()) == ["ours", "peer", "third"] and "× failed" in texts(ax.texts)


def test_phases_show_the_largest_order_of_each_problem():
    data = benchmark()
    data["results"][-1]["problem"] = "lstsq"
    assert texts(plots.phases(data).texts)[-2:] == ["solve, gaussian, n = 100", "lstsq, gaussian, n = 10"]
    assert texts(plots.phases(data, problem="lstsq").get_yticklabels()) == ["small"]


@pytest.mark.parametrize(
    ("draw", "error", "message"),
    [
        (lambda t: plots.convergence([1e-3]), TypeError, "one Report or a table"),
        (lambda t: plots.convergence(t, legend="best"), TypeError, "legend must be True or False"),
        (lambda t: plots.errors({}), TypeError, "expected the table"),
        (lambda t: plots.errors(t[:0]), ValueError, "no rows"),
        (lambda t: plots.errors(t, "sideways"), ValueError, "kind must be"),
        (lambda t: plots.iteration_map(t.drop(columns="cond")), ValueError, "lacks .* cond"),
        (lambda t: plots.iteration_map(t.assign(cond=10)), ValueError, "one family"),
        (lambda t: plots.phases(__file__), ValueError, "is not JSON"),
        (lambda t: plots.phases({}), ValueError, "list of results"),
        (lambda t: plots.phases(benchmark(format_version=2)), ValueError, "format_version 2"),
        (lambda t: plots.phases(benchmark(results=[])), ValueError, "no timed results"),
        (lambda t: plots.phases(benchmark(results=[{"n": 1}])), ValueError, "result 0 .* lacks problem"),
        (lambda t: plots.phases(benchmark(), n=7), ValueError, "there are 100, 10"),
    ],
)
def test_bad_input(table, draw, error, message):
    with pytest.raises(error, match=message):
        draw(table)


def test_a_count_stands_at_its_own_condition_number_and_a_climb_shows():
    conds = 3e2, 5e4, 1e5, 1e11
    family = {cond: gallery.spectrum(60, "geometric", cond) for cond in conds}
    table = tcsolve.study(family, [("fp16", "fp64")], maxiter=30, progress=False)
    counts = plots.iteration_map(table).texts
    assert np.log10([text.get_position()[0] for text in counts]) == pytest.approx(np.log10(conds), abs=0.06)
    assert [text.get_text().endswith("↑") for text in counts] == list(table.last_precision == "fp64")
    assert counts[-1].get_text().endswith("↑")
    assert "climbed" in texts(plots.convergence(table[-1:]).get_legend().texts)
