"""How figures are written, in the terminal and in the pages alike."""

from typing import Any

from qtvm.report.records import Result

ABSENT = "–"


def percent(fraction: float | None) -> str:
    return ABSENT if fraction is None else f"{fraction:.1%}"


def interval(bounds: list[float] | None) -> str:
    return f"{100 * bounds[0]:.1f}–{100 * bounds[1]:.1f}" if bounds else ""


def decibels(value: float | None) -> str:
    return ABSENT if value is None else f"{value:.1f} dB"


def milliseconds(value: float | None) -> str:
    if value is None:
        return ABSENT
    digits = 0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 3
    return f"{value:.{digits}f} ms"


def megabytes(size: float | None) -> str:
    if size is None:
        return ABSENT
    return f"{size / 1e6:.{0 if size >= 1e8 else 1 if size >= 1e6 else 2}f} MB"


def millions(count: float | None) -> str:
    if count is None:
        return ABSENT
    return f"{count / 1e6:,.{1 if count >= 1e7 else 2 if count >= 1e5 else 4}f} M"


def times(ratio: float | None) -> str:
    return ABSENT if ratio is None else f"{ratio:.{1 if ratio >= 10 else 2}f}×"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def precision(quant: dict[str, Any]) -> str:
    if quant["scheme"] == "none":
        return "fp32"
    weights, activations = quant["weight_bits"], quant["activation_bits"]
    name = f"int{weights}" if weights == activations else f"W{weights}A{activations}"
    if quant["scheme"] != "affine":
        return quant["scheme"]
    return f"{name} (mixed)" if quant["layers"] or quant.get("mixed") else name


def engine_title(result: Result, engine: str) -> str:
    quantized = f"TVM {precision(result['config']['quant'])}"
    # The reference for an ONNX file is that format's own runtime.
    is_onnx = (result["config"]["model"]["path"] or "").lower().endswith(".onnx")
    reference = "ONNX Runtime" if is_onnx else "torch fp32"
    return {"torch": reference, "tvm_fp32": "TVM fp32"}.get(engine, quantized)


def conditions(result: Result) -> str:
    """What was measured, and on what, in one line."""
    target, data = result["target"], result["data"]
    images = f"{counted(data['images'], 'image')} scored"
    if data["calibration_images"]:
        images += f", {data['calibration_images']:,} for calibration"
    return (
        f"{target['cpu']} ({target['instruction_set']}), {counted(target['threads'], 'thread')}, "
        f"batch {result['config']['eval']['batch_size']}; {images}"
    )
