"""What a run's figures mean: the warnings, the headline figures and the caveats."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from qtvm.report import formats
from qtvm.report.records import Result
from qtvm.report.target_notes import target_notes

# With fewer, top-1 is uncertain by over four points, and SQNR and agreement say more.
ENOUGH_IMAGES = 300
SIGNIFICANCE = 0.05
POOR_AGREEMENT = 0.9
POOR_SQNR_DB = 10.0
LARGE_LOSS = 0.02
_BLAMED_LAYERS = 3


@dataclass(frozen=True)
class Headline:
    title: str
    value: str
    detail: str


def subject(result: Result) -> str:
    """The engine that the run is about: the quantized one, if there is one."""
    return list(result["engines"])[-1]


def leads_with_top1(result: Result) -> bool:
    return bool(result["data"]["classes"]) and result["data"]["images"] >= ENOUGH_IMAGES


def median_ms(result: Result, engine: str) -> float | None:
    latency = result["engines"].get(engine, {}).get("latency_ms")
    return latency["median"] if latency else None


def speedup(result: Result, baseline: str) -> float | None:
    ours, theirs = median_ms(result, subject(result)), median_ms(result, baseline)
    return theirs / ours if ours and theirs and baseline != subject(result) else None


def top1_lost(result: Result) -> float | None:
    figures = result["engines"][subject(result)]
    paired = figures["paired"]
    return (paired["lost"] - paired["gained"]) / figures["images"] if paired else None


def worst_layers(result: Result, count: int) -> list[dict[str, Any]]:
    errors = (result["quantization"] or {}).get("errors", [])
    return sorted(errors, key=lambda error: error["local_sqnr_db"])[:count]


def warnings(result: Result) -> list[str]:
    """What is wrong with the quantized model, and which layers are to blame."""
    found = [result.get("error") and f"The run failed at its last stage: {result['error']}."]
    if "tvm_quantized" in result["engines"]:
        found += [_inaccurate(result), _slow(result)]
    return list(filter(None, found))


def headlines(result: Result) -> list[Headline]:
    name = subject(result)
    figures, images = result["engines"][name], result["data"]["images"]
    fidelity, top1 = [], []
    if figures["sqnr_db"] is not None:
        same = f"{round(figures['agreement'] * images):,} of {images:,} top classes unchanged"
        fidelity = [
            Headline("Logit SQNR", formats.decibels(figures["sqnr_db"]), "against float logits"),
            Headline("Agreement", formats.percent(figures["agreement"]), same),
        ]
    if (lost := top1_lost(result)) is not None:
        value = f"{-100 * lost:+.1f}".replace("-", "−") if lost else "0.0"
        before = formats.percent(result["engines"][result["reference"]]["top1"])
        detail = f"{before} to {formats.percent(figures['top1'])}, {_noise(figures)}"
        top1 = [Headline("Top-1 change, points", value, detail)]
    elif figures["top1"] is not None:
        detail = f"95% interval {formats.interval(figures['top1_interval'])}"
        top1 = [Headline("Top-1", formats.percent(figures["top1"]), detail)]
    found = top1 + fidelity if leads_with_top1(result) else fidelity + top1
    for baseline in ("tvm_fp32", "torch"):
        if ratio := speedup(result, baseline):
            before, after = (formats.milliseconds(median_ms(result, e)) for e in (baseline, name))
            title = f"Speed over {formats.engine_title(result, baseline)}"
            found.append(Headline(title, formats.times(ratio), f"{before} to {after}"))
    ours, theirs = (
        result["engines"].get(e, {}).get("estimated_cycles") for e in (name, "tvm_fp32")
    )
    if ours and theirs and name != "tvm_fp32":
        detail = f"{formats.millions(theirs)} to {formats.millions(ours)} cycles, not measured"
        title = "Estimated speed over TVM fp32"
        found.append(Headline(title, formats.times(theirs / ours), detail))
    first = next(iter(result["engines"]))
    share = figures["size_bytes"] / max(result["engines"][first]["size_bytes"], 1)
    detail = f"{share:.0%} of {formats.engine_title(result, first)}" if first != name else ""
    return [*found, Headline("Size", formats.megabytes(figures["size_bytes"]), detail)]


def notes(result: Result) -> list[str]:
    """What to keep in mind when reading the figures."""
    data, engines, found = result["data"], result["engines"], []
    if result["model"]["untrained"]:
        found.append("The weights are random, so top-1 and agreement mean little.")
    if result["config"]["data"]["kind"] == "sample":
        found.append(
            f"The {data['images']} embedded photos are model-labelled, and too few to measure "
            "accuracy: go by SQNR and agreement. For a real dataset, add data=imagenette, which "
            "downloads it, or data=imagenet data.root=DIR."
        )
    elif data["classes"] and not leads_with_top1(result):
        found.append(f"Top-1 is noisy on {data['images']} images: go by SQNR and agreement.")
    found += data["notes"] + (result["quantization"] or {}).get("notes", [])
    if floats := _float_layers(engines.get("tvm_quantized", {}).get("steps", [])):
        found.append(floats)
    found += filter(None, (_tuning(result, engine) for engine in engines))
    found += target_notes(result)
    if reused := [formats.engine_title(result, e) for e in engines if is_reused(engines[e])]:
        found.append(
            f"The latency of {', '.join(reused)} is reused from an earlier run on this machine. "
            "eval.reuse_latency=false measures it again."
        )
    return found


def is_reused(figures: dict[str, Any]) -> bool:
    return bool(figures["latency_ms"] and figures["latency_ms"]["reused"])


def _noise(figures: dict[str, Any]) -> str:
    p_value = figures["paired"]["p_value"]
    side = "beyond" if p_value < SIGNIFICANCE else "within"
    shown = "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"
    return f"{side} the noise of {figures['images']:,} images, {shown}"


def _tuning(result: Result, engine: str) -> str | None:
    tuning, title = result["engines"][engine].get("tuning"), formats.engine_title(result, engine)
    if not tuning or not (tuning["search"] or tuning["layers"]):
        return None
    layers = f"{len(tuning['layers'])} of its layers"
    if not (search := tuning["search"]):
        return f"{title} takes schedules from the tuning log in {layers}; tune.log=false does not."
    text = f"Tuning {title} tried {search['trials']} schedules in {search['seconds']:.0f} s"
    if not tuning["layers"]:
        return f"{text}, and kept the defaults: nothing was clearly faster."
    return f"{text}. With {layers} changed, it has {formats.times(search['speedup'])} the speed."


def _inaccurate(result: Result) -> str | None:
    figures = result["engines"]["tvm_quantized"]
    if figures["sqnr_db"] is None:
        return None
    # One changed image of a handful proves nothing, so the interval must be low too.
    disagrees = figures["agreement"] < POOR_AGREEMENT and figures["agreement_interval"][1] < 0.95
    lost = top1_lost(result) or 0
    loses = lost > LARGE_LOSS and figures["paired"]["p_value"] < SIGNIFICANCE
    if not (disagrees or loses or figures["sqnr_db"] < POOR_SQNR_DB):
        return None
    text = (
        f"{formats.engine_title(result, 'tvm_quantized')} agrees badly with float: the same top "
        f"class on {formats.percent(figures['agreement'])} of images, and a logit SQNR of "
        f"{formats.decibels(figures['sqnr_db'])}"
    )
    text += f"; it loses {100 * lost:.1f} points of top-1." if loses else "."
    if worst := worst_layers(result, _BLAMED_LAYERS):
        named = ", ".join(f"{e['name']} ({formats.decibels(e['local_sqnr_db'])})" for e in worst)
        text += f" The layers with the most error of their own: {named}."
        text += " quant.layers can give them more bits."
    return text


def _slow(result: Result) -> str | None:
    ratios = {name: ratio for name in ("tvm_fp32", "torch") if (ratio := speedup(result, name))}
    if not ratios or min(ratios.values()) >= 1:
        return None
    fastest = min(ratios, key=ratios.__getitem__)
    ours, theirs = (formats.milliseconds(median_ms(result, e)) for e in ("tvm_quantized", fastest))
    text = (
        f"{formats.engine_title(result, 'tvm_quantized')} is slower than float: {ours}, against "
        f"{theirs} for {formats.engine_title(result, fastest)}."
    )
    cost = _ms_by_layer(result["engines"]["tvm_quantized"]["steps"])
    # Where our own float build is the faster, blame what the layers add to it; else their time.
    base = _ms_by_layer(result["engines"]["tvm_fp32"]["steps"] if fastest == "tvm_fp32" else [])
    blamed = sorted(cost, key=lambda name: base[name] - cost[name])[:_BLAMED_LAYERS]
    named = [
        f"{name} ({formats.milliseconds(cost[name])}"
        + (f", {formats.milliseconds(base[name])} in float)" if base[name] else ")")
        for name in blamed
        if cost[name] > base[name]
    ]
    return text + (f" The layers to blame: {', '.join(named)}." if named else "")


def _ms_by_layer(steps: list[dict[str, Any]]) -> dict[str, float]:
    total: dict[str, float] = defaultdict(float)
    for step in steps:
        total[step["name"]] += step["ms"] or 0
    return total


def runs_in_float(step: dict[str, Any]) -> bool:
    """A copy of float logits computes nothing, so it does not count."""
    return not step["integer"] and step["kernel"] != "copy"


def _float_layers(steps: list[dict[str, Any]]) -> str | None:
    floats = _ms_by_layer(list(filter(runs_in_float, steps)))
    if not floats:
        return None
    names = sorted(floats, key=lambda name: -floats[name])
    listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
    total = sum(_ms_by_layer(steps).values())
    share = f", taking {sum(floats.values()) / total:.0%} of the time" if total else ""
    return f"Left in float{share}: {listed}."
