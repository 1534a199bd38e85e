"""The pages' plots. Each is an SVG in a data URI, so that a page is one file and runs no script."""

import base64
import io
import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, ParamSpec

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from qtvm.report import formats
from qtvm.report.comparison import Comparison, Row, group
from qtvm.report.records import Result

Arguments = ParamSpec("Arguments")
INK, GREY, BLUE, ORANGE, RED = "#1c2430", "#98a2b3", "#2563eb", "#d97706", "#c2321f"
_LAYER, _WORST = "#c7d7fe", "#fbbf77"
_SERIES = (BLUE, ORANGE, "#0d9488", "#9333ea", RED, INK)
_ENGINE_COLOURS = {"torch": GREY, "tvm_fp32": "#475467", "tvm_quantized": BLUE}
METRICS = {"top1": "Top-1", "agreement": "Agreement with float", "sqnr_db": "Logit SQNR, dB"}
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # a layer's name may hold dollar signs
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 9.5,
    "text.color": INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#d0d5dd",
    "axes.labelcolor": "#475467",
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eef0f4",
    "xtick.color": "#475467",
    "ytick.color": "#475467",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "figure.constrained_layout.wspace": 0.06,
}


def _plot(draw: Callable[Arguments, Figure]) -> Callable[Arguments, str]:
    @wraps(draw)
    def as_data_uri(*args: Arguments.args, **kwargs: Arguments.kwargs) -> str:
        svg = io.BytesIO()
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            # The browser draws the text, so it does not matter what glyphs our font lacks.
            warnings.filterwarnings("ignore", "Glyph .* missing")
            draw(*args, **kwargs).savefig(svg, format="svg", metadata={"Date": None})
        return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"

    return as_data_uri


@_plot
def latencies(result: Result) -> Figure:
    timed = {name: e["latency_ms"] for name, e in result["engines"].items() if e["latency_ms"]}
    figure = Figure((10.6, 0.75 + 0.55 * len(timed)))
    axes, jitter = figure.subplots(), np.random.default_rng(0)
    # Pauses of the machine would squeeze everything else into a corner.
    limit = 1.25 * max(min(latency["p90"], 1.5 * latency["median"]) for latency in timed.values())
    for row, (name, latency) in enumerate(timed.items()):
        samples, median = np.minimum(latency["samples"], limit), latency["median"]
        colour = _ENGINE_COLOURS[name]
        axes.barh(row, median, 0.56, color=colour, alpha=0.14)
        heights = row + jitter.uniform(-0.22, 0.22, len(samples))
        axes.plot(samples, heights, "o", ms=2.6, mew=0, color=colour, alpha=0.5, clip_on=False)
        axes.vlines(median, row - 0.33, row + 0.33, INK, linewidth=1.4)
    labels = [
        f"{formats.engine_title(result, name)}\n{formats.milliseconds(latency['median'])}"
        for name, latency in timed.items()
    ]
    axes.set_yticks(range(len(timed)), labels)
    axes.set(xlim=(0, limit), ylim=(len(timed) - 0.5, -0.5), xlabel="Milliseconds per batch")
    axes.grid(False, axis="y")
    return figure


@_plot
def layer_errors(errors: list[dict[str, Any]], worst: list[dict[str, Any]]) -> Figure:
    figure = Figure((10.6, 3.7))
    axes = figure.subplots()
    # A layer that rounds nothing has no bounded SQNR; leave it out rather than flatten the rest.
    own, total = (
        [error[key] if error[key] < 120 else math.nan for error in errors]
        for key in ("local_sqnr_db", "sqnr_db")
    )
    colours = [_WORST if error in worst else _LAYER for error in errors]
    axes.bar(range(len(errors)), own, color=colours)
    axes.plot(total, "o-", color=INK, ms=3, lw=1.2, label="In the network, with earlier error")
    axes.fill([], [], color=_LAYER, label="The layer's own rounding")
    axes.fill([], [], color=_WORST, label="The worst layers")
    step = math.ceil(len(errors) / 36)
    names = [_shortened(error["name"], 22) for error in errors[::step]]
    axes.set_xticks(range(0, len(errors), step), names, rotation=40, ha="right", size=8)
    axes.set(ylabel="SQNR, dB (higher is better)", xlim=(-0.8, len(errors) - 0.2))
    axes.grid(False, axis="x")
    figure.legend(loc="outside upper right", ncols=3)
    return figure


@_plot
def histograms(errors: list[dict[str, Any]]) -> Figure:
    figure = Figure((10.6, 2.3))
    for axes, error in itertools.zip_longest(figure.subplots(1, max(len(errors), 3)), errors):
        if error is None:
            axes.set_axis_off()
            continue
        edges, counts = error["histogram"]
        axes.stairs(counts, edges, fill=True, color=GREY)
        axes.axvspan(*error["clip"], color=BLUE, alpha=0.1, linewidth=0)
        for bound in error["clip"]:
            axes.axvline(bound, color=BLUE, linewidth=1.2)
        title = f"{_shortened(error['name'], 30)}, {formats.decibels(error['local_sqnr_db'])}"
        axes.set(title=title, yscale="log", yticks=[])
        axes.minorticks_off()
        axes.grid(False)
    return figure


@_plot
def trade_offs(comparison: Comparison, metric: str) -> Figure:
    """Accuracy against latency and against size, with the Pareto fronts."""
    costs = {
        "latency_ms_per_image": ("Latency, ms per image", 1.0),
        "size_bytes": ("Size, MB", 1e-6),
    }
    fronts = {cost: front for cost in costs if (front := comparison.pareto_front(cost, metric))}
    figure = Figure((10.6, 3.7))
    for axes, (cost, front) in zip(figure.subplots(1, 2), fronts.items(), strict=False):
        title, scale = costs[cost]
        points = {
            row.number: (row.figures[cost] * scale, row.figures[metric])
            for row in comparison.rows
            if None not in (row.figures[cost], row.figures[metric])
        }
        for _, members in itertools.groupby(front, partial(group, cost=cost)):
            line = np.array([points[row.number] for row in members])
            axes.step(*line.T, where="post", color=BLUE, linewidth=1.2, alpha=0.6)
        best = {row.number for row in front}
        for number, point in sorted(points.items(), key=lambda item: item[0] in best):
            dot = {"boxstyle": "circle", "fc": BLUE if number in best else GREY, "ec": "white"}
            axes.text(*point, str(number), ha="center", va="center", c="white", size=8, bbox=dot)
        axes.update_datalim(list(points.values()))
        axes.margins(0.08, 0.1)
        # From zero, so that a difference within the noise looks like one.
        axes.set(xlabel=title, xlim=(0, 1.1 * max(x for x, _ in points.values())))
        _label_metric(axes, metric)
    for unused in figure.axes[len(fronts) :]:
        unused.set_axis_off()
    return figure


@_plot
def bit_widths(comparison: Comparison, metrics: list[str]) -> Figure:
    """Accuracy against the width that varies most; a line joins runs that differ in it alone."""
    rows = [(row, result["config"]["quant"]) for row, result in comparison.finished]
    rows = [(row, quant) for row, quant in rows if row.figures["engine"] == "tvm_quantized"]
    width = max("weight_bits", "activation_bits", key=lambda key: len({q[key] for _, q in rows}))
    hidden = {f"quant.{width}"}
    if all(quant["weight_bits"] == quant["activation_bits"] for _, quant in rows):
        hidden = {"quant.weight_bits", "quant.activation_bits"}
    shown = [k for k in comparison.varied if len({row.settings[k] for row, _ in rows}) > 1]
    series: dict[str, list[tuple[int, Row]]] = defaultdict(list)
    for row, quant in rows:
        parts = [f"{comparison.varied[k]}={row.settings[k]}" for k in shown if k not in hidden]
        parts += [f"data {row.data}"] if len(comparison.datasets) > 1 else []
        series[_shortened(", ".join(parts), 60)].append((quant[width], row))
    figure = Figure((10.6, 3.4))
    for axes, metric in zip(figure.subplots(1, 2), metrics, strict=False):
        for colour, (label, members) in zip(itertools.cycle(_SERIES), series.items()):
            members.sort(key=lambda member: member[0])
            values = np.array([row.figures[metric] for _, row in members], float)
            axes.plot([bits for bits, _ in members], values, "o-", color=colour, label=label)
        axes.set_xticks(sorted({quant[width] for _, quant in rows}))
        axes.set_xlabel("Bits" if len(hidden) == 2 else width.replace("_", " ").capitalize())
        _label_metric(axes, metric)
    if len(series) > 1:
        figure.legend(figure.axes[0].lines, list(series), loc="outside upper right", ncols=3)
    return figure


def _label_metric(axes: Axes, metric: str) -> None:
    axes.set_ylabel(METRICS[metric])
    if metric != "sqnr_db":
        axes.yaxis.set_major_locator(MaxNLocator(6))
        axes.yaxis.set_major_formatter(PercentFormatter(1.0))
        axes.set_yticks([tick for tick in axes.get_yticks() if _is_shown(tick, *axes.get_ylim())])


def _is_shown(tick: float, low: float, high: float) -> bool:
    return max(low, 0) <= tick <= min(high, 1 + 1e-9)


def _shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"…{text[1 - length :]}"
