"""Each kernel's time against what this CPU could do at best."""

from typing import Any


def rate_steps(
    steps: list[dict[str, Any]], step_ms: list[float] | None, peaks: dict[str, Any] | None
) -> list[dict[str, Any]]:
    """The steps with their `ms`, the limit that `bound`s each, and its `share_of_peak`."""
    times = step_ms or [None] * len(steps)  # type: ignore[list-item]
    return [
        {**step, "ms": ms, **_against_peak(step, ms, peaks)}
        for step, ms in zip(steps, times, strict=True)
    ]


def _multiplies(step: dict[str, Any]) -> float:
    """`macs` counts those of the direct sum, and Winograd makes fewer."""
    size = (step.get("schedule") or {}).get("size")
    return float(step["macs"] * ((size + 2) ** 2 / (3 * size) ** 2 if size else 1))


def _against_peak(
    step: dict[str, Any], ms: float | None, peaks: dict[str, Any] | None
) -> dict[str, Any]:
    if not ms or not peaks:
        return {"bound": None, "share_of_peak": None}
    rate = peaks["macs_per_second"].get(step["instruction"])
    least_seconds = {
        "memory": step["bytes"] / peaks["bytes_per_second"],
        "compute": _multiplies(step) / rate if rate else 0.0,
    }
    bound = max(least_seconds, key=least_seconds.__getitem__)
    return {"bound": bound, "share_of_peak": 1e3 * least_seconds[bound] / ms}
