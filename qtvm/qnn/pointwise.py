"""Smooth activations for integer layers, in plain arithmetic: libm differs between targets.

Each is within 1e-3 of the true function, which is far below one step of an 8-bit tensor.
"""

from tvm import relax

from qtvm.ir.builder import Composite, composite, constant, emit
from qtvm.ir.graph import Expr

# exp(-x) ≈ ((SLOPE·x - VERTEX)² + FLOOR)³², fitted for the least maximum error of SiLU.
SLOPE, VERTEX, FLOOR = 0.02205091, 0.70969976, 0.49633557
SQUARINGS = 5


def _one_plus_decay(x: Expr) -> Expr:
    """1 + exp(-x). Past its vertex the parabola would rise again, so x stops there."""
    shifted = relax.op.minimum(x, constant(VERTEX / SLOPE)) * constant(SLOPE) - constant(VERTEX)
    shifted = emit(shifted)
    decay = emit(shifted * shifted + constant(FLOOR))
    for _ in range(SQUARINGS):
        decay = emit(decay * decay)
    return decay + constant(1)


@composite("qnn.sigmoid")
def sigmoid(x: Expr) -> Expr:
    return constant(1) / _one_plus_decay(x)


@composite("qnn.silu")
def silu(x: Expr) -> Expr:
    return x / _one_plus_decay(x)


@composite("qnn.tanh")
def tanh(x: Expr) -> Expr:
    return constant(2) / _one_plus_decay(x + x) - constant(1)


@composite("qnn.gelu")
def gelu(x: Expr) -> Expr:
    """GELU's tanh form, written as x·sigmoid(x·(a + b·x²))."""
    return x / _one_plus_decay(x * (x * x * constant(0.07135482) + constant(1.5957691)))


REPLACING: dict[str, Composite] = {
    "sigmoid": sigmoid,
    "nn.silu": silu,
    "tanh": tanh,
    "nn.gelu": gelu,
    "nn.gelu_tanh": gelu,
}
