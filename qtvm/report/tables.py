"""The two main tables as text, for the terminal and the pages to lay out."""

from collections.abc import Callable
from typing import Any

from qtvm.report import formats, verdict
from qtvm.report.comparison import Comparison, Row
from qtvm.report.records import Result

# A cell is a figure, and a remark in smaller print.
Cell = tuple[str, str]


def engine_columns(result: Result) -> dict[str, list[Cell]]:
    """Each measure that the run has, with a cell for each engine."""

    def proportion(key: str) -> Callable[[dict[str, Any]], Cell]:
        return lambda e: (formats.percent(e[key]), formats.interval(e[f"{key}_interval"]))

    def latency(key: str) -> Callable[[dict[str, Any]], Cell]:
        return lambda e: (
            formats.milliseconds((e["latency_ms"] or {}).get(key)),
            "reused" if key == "median" and verdict.is_reused(e) else "",
        )

    measures = {
        "Top-1": proportion("top1"),
        "Top-5": proportion("top5"),
        "Agreement": proportion("agreement"),
        "Logit SQNR": lambda e: (formats.decibels(e["sqnr_db"]), ""),
        "Median latency": latency("median"),
        "Mean": latency("mean"),
        "p90": latency("p90"),
        "Minimum": latency("min"),
        "Spread (IQR)": latency("iqr"),
        "Estimated cycles": lambda e: (formats.millions(e.get("estimated_cycles")), ""),
        "Size": lambda e: (formats.megabytes(e["size_bytes"]), ""),
        "Peak memory": lambda e: (formats.megabytes(e["peak_memory_bytes"]), ""),
    }
    engines = result["engines"].values()
    return _filled({title: list(map(cell, engines)) for title, cell in measures.items()})


def run_columns(comparison: Comparison) -> dict[str, list[Cell]]:
    """Each measure that any run has, with a cell for each run."""

    def figure(key: str, write: Callable[[Any], str]) -> Callable[[Row], Cell]:
        return lambda row: (write(row.figures[key]), "")

    accuracy = {
        "top1": ("Top-1", figure("top1", formats.percent)),
        "sqnr_db": ("SQNR", figure("sqnr_db", formats.decibels)),
        "agreement": ("Agreement", figure("agreement", formats.percent)),
    }
    measures = dict(accuracy[key] for key in comparison.metrics)
    measures["Latency"] = lambda row: (
        formats.milliseconds(row.figures["latency_ms"]),
        "reused" if row.figures["latency_reused"] else "",
    )
    if "eval.batch_size" in comparison.varied:
        measures["Per image"] = figure("latency_ms_per_image", formats.milliseconds)
    measures["Over TVM fp32"] = figure("speedup_over_tvm_fp32", formats.times)
    measures["Over torch"] = figure("speedup_over_torch", formats.times)
    measures["Estimated cycles"] = figure("estimated_cycles", formats.millions)
    measures["Size"] = figure("size_bytes", formats.megabytes)
    if len(comparison.machines) > 1:
        measures["Machine"] = lambda row: (row.machine, "")
    if len(comparison.datasets) > 1:
        measures["Data"] = lambda row: (row.data, "")
    return _filled({title: list(map(cell, comparison.rows)) for title, cell in measures.items()})


def _filled(columns: dict[str, list[Cell]]) -> dict[str, list[Cell]]:
    return {
        title: cells
        for title, cells in columns.items()
        if any(figure != formats.ABSENT for figure, _ in cells)
    }
