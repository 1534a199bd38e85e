"""A sigmoid in plain arithmetic, like `pointwise`'s, but slower and within 1e-6."""

from math import factorial

from tvm import relax

from qtvm.ir.builder import composite, constant, emit
from qtvm.ir.graph import Expr

SQUARINGS, DEGREE, FLAT_BEYOND = 3, 8, 20


@composite("qnn.precise_sigmoid")
def precise_sigmoid(x: Expr) -> Expr:
    """exp(-x) is Taylor's series at -x/8, squared three times."""
    small = emit(relax.op.clip(x, -FLAT_BEYOND, FLAT_BEYOND) * constant(-(0.5**SQUARINGS)))
    decay = constant(1 / factorial(DEGREE))
    for power in reversed(range(DEGREE)):
        decay = emit(decay * small + constant(1 / factorial(power)))
    for _ in range(SQUARINGS):
        decay = emit(decay * decay)
    return constant(1) / (decay + constant(1))
