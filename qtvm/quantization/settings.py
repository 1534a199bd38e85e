"""What the user asks of the quantizer. Importing this loads neither TVM nor torch."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from qtvm.checks import require_choice
from qtvm.errors import QtvmError

BIT_WIDTHS = (2, 3, 4, 5, 6, 7, 8, 16)
SCHEMES = ("affine", "relay", "none")
CALIBRATIONS = ("minmax", "percentile", "kl", "mse")
ROUNDINGS = ("auto", "nearest", "gptq", "learned")
LAYER_KEYS = ("weight_bits", "activation_bits")


@dataclass
class QuantSettings:
    scheme: str = "affine"
    weight_bits: int = 8
    activation_bits: int = 8
    calibration: str = "mse"
    # "auto" is gptq for weights below 8 bits, and nearest for the others.
    rounding: str = "auto"
    # The time budget of learned rounding.
    rounding_seconds: float = 600.0
    # Layer name or glob pattern -> {"weight_bits": n, "activation_bits": n}. The last match wins.
    layers: dict[str, Any] = field(default_factory=dict)
    # relay.quantize's own keys, for the relay scheme.
    qconfig: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_choice("quant.scheme", self.scheme, SCHEMES)
        require_choice("quant.weight_bits", self.weight_bits, BIT_WIDTHS)
        require_choice("quant.activation_bits", self.activation_bits, BIT_WIDTHS)
        require_choice("quant.calibration", self.calibration, CALIBRATIONS)
        require_choice("quant.rounding", self.rounding, ROUNDINGS)
        if self.rounding_seconds <= 0:
            raise QtvmError(f"quant.rounding_seconds must be positive, not {self.rounding_seconds}")
        for pattern, widths in self.layers.items():
            if not isinstance(widths, dict):
                raise QtvmError(
                    f"quant.layers[{pattern}] must be a mapping like {{weight_bits: 4}}"
                )
            for key, bits in widths.items():
                require_choice(f"a key of quant.layers[{pattern}]", key, LAYER_KEYS)
                require_choice(f"quant.layers[{pattern}].{key}", bits, BIT_WIDTHS)

    def overrides(self, layer: str) -> dict[str, int]:
        """The widths that `layers` sets for one layer."""
        return {
            key: bits
            for pattern, widths in self.layers.items()
            if fnmatchcase(layer, pattern)
            for key, bits in widths.items()
        }
