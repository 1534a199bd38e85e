"""Whether a device gave the outputs that this machine's build of the same model gives."""

from dataclasses import dataclass
from typing import Any

import numpy as np

# For a model with float layers, whose sums are ordered and fused differently on each target: the
# largest difference, as a share of the largest output.
FLOAT_TOLERANCE = 1e-4
# Where such a float is rounded to an integer, a last bit can become a whole quantization step.
MIXED_TOLERANCE = 0.05


@dataclass(frozen=True)
class Verification:
    images: int
    identical: bool
    difference: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.identical or self.difference < self.tolerance


def tolerance_of(steps: list[dict[str, Any]]) -> float:
    """Elementwise floats and maxima round the same everywhere. Sums of floats do not."""
    exact = ("copy", "elementwise", "max_pool")
    if all(step["integer"] or step["kernel"] in exact for step in steps):
        return 0.0
    rounds = any(step["integer"] and step["macs"] for step in steps)
    return MIXED_TOLERANCE if rounds else FLOAT_TOLERANCE


def verify(expected: np.ndarray, actual: np.ndarray, tolerance: float) -> Verification:
    """The first axis counts images."""
    identical = np.array_equal(expected, actual, equal_nan=True)
    with np.errstate(all="ignore"):
        share = np.abs(actual.astype(float) - expected).max() / np.abs(expected).max()
    difference = 0.0 if identical else float(np.nan_to_num(share, nan=1, posinf=1))
    return Verification(len(expected), identical, difference, tolerance)
