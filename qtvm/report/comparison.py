"""Many runs side by side: a row for each, named by the settings in which they differ."""

import itertools
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qtvm.report import verdict
from qtvm.report.records import Record, Result

# These change neither the model nor what is measured.
_INCIDENTAL = (
    "cache.",
    "build.dump",
    "eval.reuse_latency",
    "eval.stop_near_chance",
    "eval.verified_images",
)
FIGURES = (
    *("engine", "images", "top1", "top5", "top1_lost", "p_value", "agreement", "sqnr_db"),
    *("latency_ms", "latency_ms_per_image", "latency_reused", "speedup_over_tvm_fp32"),
    *("speedup_over_torch", "size_bytes", "peak_memory_bytes", "estimated_cycles"),
)


@dataclass(frozen=True)
class Row:
    number: int
    record: Record
    # The run's folder, relative to the summary's.
    folder: str
    # The value of each setting that differs between the runs.
    settings: dict[str, str]
    # FIGURES, of the quantized engine if there is one. All None for a failed run.
    figures: dict[str, Any]
    # Runs with the same letter had the same machine, or the same scored images and labels.
    machine: str
    data: str

    @property
    def warnings(self) -> list[str]:
        return self.record.result["warnings"] if self.record.result else []


@dataclass(frozen=True)
class Comparison:
    rows: list[Row]
    # The settings that differ, each with the shortest name that tells it from the others.
    varied: dict[str, str]
    machines: dict[str, str]
    datasets: dict[str, str]

    @property
    def finished(self) -> list[tuple[Row, Result]]:
        return [(row, row.record.result) for row in self.rows if row.record.result]

    @property
    def is_mixed(self) -> bool:
        return len(self.machines) > 1 or len(self.datasets) > 1

    @property
    def metrics(self) -> list[str]:
        """The measures of accuracy that the runs have, the most telling first."""
        top1_leads = all(verdict.leads_with_top1(result) for _, result in self.finished)
        order = ("top1", "sqnr_db", "agreement") if top1_leads else ("sqnr_db", "agreement", "top1")
        return [key for key in order if any(row.figures[key] is not None for row in self.rows)]

    def pareto_front(self, cost: str, metric: str) -> list[Row]:
        """The rows that no comparable row beats in both, by rising cost."""
        rows = [row for row in self.rows if None not in (row.figures[cost], row.figures[metric])]

        def beats(one: Row, other: Row) -> bool:
            ours, theirs = ((r.figures[metric], -r.figures[cost]) for r in (one, other))
            better = ours != theirs and ours[0] >= theirs[0] and ours[1] >= theirs[1]
            return better and group(one, cost) == group(other, cost)

        front = [row for row in rows if not any(beats(rival, row) for rival in rows)]
        return sorted(front, key=lambda row: (group(row, cost), row.figures[cost]))


def group(row: Row, cost: str) -> tuple[str, str]:
    """Rows compare only within a group. A size is the same on every machine; a time is not."""
    return row.data, "" if cost == "size_bytes" else row.machine


def compare(records: Sequence[Record], root: Path) -> Comparison:
    configs = [_flatten(record.result["config"]) if record.result else {} for record in records]
    keys = dict.fromkeys(itertools.chain(*configs))
    varied = [key for key in keys if _varies(key, configs)]
    machines: dict[str, str] = {}
    datasets: dict[str, str] = {}
    rows = []
    for number, (record, config) in enumerate(zip(records, configs, strict=True)):
        result = record.result
        rows.append(
            Row(
                number,
                record,
                folder=os.path.relpath(record.folder.resolve(), root.resolve()),
                settings={key: config.get(key, "") for key in varied},
                figures=_figures(result) if result else dict.fromkeys(FIGURES),
                machine=_letter(machines, _describe_machine(result)) if result else "",
                data=_letter(datasets, _describe_data(result)) if result else "",
            )
        )
    leaves = [key.rpartition(".")[2] for key in varied]
    short = {
        key: leaf if leaves.count(leaf) == 1 and leaf != "name" else key
        for key, leaf in zip(varied, leaves, strict=True)
    }
    return Comparison(rows, short, machines, datasets)


def _varies(key: str, configs: list[dict[str, Any]]) -> bool:
    # Only Relay's scheme has these keys, and `quant.scheme` already tells it from the others.
    relays_own = key.startswith("quant.qconfig.")
    values = {c.get(key) for c in configs if c and (key in c or not relays_own)}
    return len(values) > 1 and not key.startswith(_INCIDENTAL)


def _figures(result: Result) -> dict[str, Any]:
    name = verdict.subject(result)
    engine, latency = result["engines"][name], verdict.median_ms(result, name)
    derived = {
        "engine": name,
        "top1_lost": verdict.top1_lost(result),
        "p_value": (engine["paired"] or {}).get("p_value"),
        "latency_ms": latency,
        "estimated_cycles": engine.get("estimated_cycles"),
        "latency_ms_per_image": latency and latency / result["config"]["eval"]["batch_size"],
        "latency_reused": verdict.is_reused(engine),
        "speedup_over_tvm_fp32": verdict.speedup(result, "tvm_fp32"),
        "speedup_over_torch": verdict.speedup(result, "torch"),
    }
    return {key: (engine | derived)[key] for key in FIGURES}


def _flatten(config: dict[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in config.items():
        if isinstance(value, dict) and key != "layers":
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value if isinstance(value, str) else json.dumps(value)
    return flat


def _letter(known: dict[str, str], description: str) -> str:
    """A, B, and so on, by order of appearance. `known` maps descriptions to their letters."""
    count = len(known)
    return known.setdefault(description, chr(ord("A") + count % 26) + str(count // 26 or ""))


def _describe_machine(result: Result) -> str:
    if board := result["target"].get("board"):
        return f"{result['target']['cpu']}, {board['cores']} cores, on {board['address']}"
    machine = result["machine"]
    return f"{machine['cpu']}, {machine['cores']} cores, on {machine['hostname']}"


def _describe_data(result: Result) -> str:
    data = result["data"]
    return f"{data['images']:,} images with the fingerprint {data['digest'][:12]}"
