"""The values of Relay's scheme, while it is being realized.

Each carries a bound on its integers, and is computed in a type that holds that bound. So nothing
wraps around, whichever types the qconfig names.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from tvm import relax

from qtvm.ir.builder import constant, emit
from qtvm.ir.graph import Expr, dtype_of
from qtvm.qnn import ops
from qtvm.qnn.fixed_point import fixed_point_multiply
from qtvm.quantization.realize import Realized


def storage_type(bound: int) -> str:
    for dtype in ("int8", "int16", "int32", "int64"):
        if bound <= np.iinfo(dtype).max:
            return dtype
    raise OverflowError


def working_type(bound: int) -> str:
    """Narrower types would end a kernel, since they are what gets stored."""
    return storage_type(max(bound, 2**16))


@dataclass(frozen=True)
class Fixed(Realized):
    """tensor·step, where no integer's magnitude exceeds `bound`."""

    tensor: Expr
    step: np.float32
    bound: int

    def to_float(self) -> Expr:
        return ops.dequantize(self.tensor, constant(self.step), constant(0))

    def shared(self) -> Fixed:
        return replace(self, tensor=self.stored())

    def stored(self) -> Expr:
        return self.typed(storage_type(self.bound))

    def typed(self, dtype: str) -> Expr:
        same = dtype_of(self.tensor) == dtype
        return self.tensor if same else emit(relax.op.astype(self.tensor, dtype))

    def times(self, ratio: float, step: np.float32, rounding: str) -> Fixed:
        """The integers multiplied by `ratio`, now meaning multiples of `step`.

        Relay's 31-bit multiplier holds a float32 exactly. So does the shortest fraction, with which
        a power of two is a bare shift, and most products fit 32 bits.
        """
        if ratio == 1:
            return replace(self, step=step)
        multiplier, divisor = float(ratio).as_integer_ratio()
        largest = self.bound * multiplier + divisor
        product = fixed_point_multiply(
            self.tensor,
            multiplier=multiplier,
            shift=divisor.bit_length() - 1,
            rounding=rounding,
            dtype=working_type(largest),
        )
        return Fixed(product, step, largest // divisor)

    def aligned(self, step: np.float32, rounding: str) -> Fixed:
        ratio = self.step / step
        return self.times(power_of_two(ratio) or float(ratio), step, rounding)

    def saturated(self, limit: int) -> Fixed:
        if self.bound <= limit:
            return self
        clipped = emit(relax.op.clip(self.tensor, -limit, limit))
        narrowed = Fixed(clipped, self.step, limit)
        return replace(narrowed, tensor=narrowed.typed(working_type(limit)))


def power_of_two(ratio: np.float32) -> float | None:
    """Relay judged by a float32 logarithm, which also takes a ratio a few ulps away for one."""
    exponent = float(np.float32(np.log2(float(ratio))))
    return 2.0**exponent if exponent.is_integer() else None
