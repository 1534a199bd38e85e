"""The kinds of operator that passes tell apart, and NumPy's reading of the simplest kind."""

import numpy as np

from qtvm.ir.graph import Node

# Each output element depends on the same element of every operand, after broadcasting.
ELEMENTWISE = frozenset({
    "abs", "add", "astype", "bitwise_and", "clip", "divide", "equal", "erf", "exp", "floor",
    "greater", "greater_equal", "left_shift", "less", "less_equal", "logical_and", "logical_not",
    "logical_or", "maximum", "minimum", "multiply", "negative", "nn.gelu", "nn.gelu_tanh",
    "nn.relu", "nn.silu", "not_equal", "right_shift", "round", "rsqrt", "sigmoid", "sqrt",
    "subtract", "tanh", "where",
})  # fmt: skip

# Each output element is an element of the first operand, so no kernel is needed.
VIEWS = frozenset({"broadcast_to", "permute_dims", "reshape", "strided_slice", "take"})

# Layers with weights, which are their second operand and have the output channels on axis 0.
FLOAT_LINEAR = frozenset({"nn.conv2d", "nn.dense"})
LINEAR = FLOAT_LINEAR | {"qnn.conv2d", "qnn.dense"}

# Operators whose kernel can apply elementwise operators to its results before it stores them.
ANCHORS = LINEAR | {"matmul", "nn.layer_norm", "nn.max_pool", "nn.softmax", "nn.sum_pool"}


def is_anchor(node: Node) -> bool:
    """Whether `node` is one of `ANCHORS`, in a form that its kernel takes."""
    if node.op in LINEAR:
        return node.args[1].is_constant and (node.op not in FLOAT_LINEAR or node.dtype == "float32")
    if node.op == "matmul":
        return node.dtype == "float32" and all(len(arg.shape) > 1 for arg in node.args)
    if node.op == "nn.layer_norm":
        return [axis % len(node.shape) for axis in node.attrs["axes"]] == [len(node.shape) - 1]
    return node.op in ANCHORS


def channel_axis(linear: Node) -> int:
    """The axis that a convolution or dense layer reduces over, and writes its channels on."""
    return 1 if linear.op.endswith("conv2d") else len(linear.shape) - 1


def slices(node: Node) -> list[slice]:
    """A `strided_slice` as one Python slice for each axis."""
    axes, begins, ends, *steps = node.literals
    result = [slice(None)] * len(node.shape)
    for i, axis in enumerate(axes):
        result[axis] = slice(begins[i], ends[i], steps[0][i] if steps else 1)
    return result


def permutation(node: Node) -> list[int]:
    rank = len(node.shape)
    return [axis % rank for axis in node.attrs["axes"] or reversed(range(rank))]


def compact(array: np.ndarray) -> np.ndarray:
    """`array` with every axis that it does not vary along cut to length one."""
    for axis in range(array.ndim):
        first = array[(slice(None),) * axis + (slice(1),)]
        if array.shape[axis] > 1 and (array.strides[axis] == 0 or (array == first).all()):
            array = first
    return array


def rearrange(node: Node, arrays: list[np.ndarray]) -> np.ndarray:
    """Move per-element values, such as scales, as a view or a `concat` moves the elements.

    The arrays broadcast against the operands, and the result against the node.
    """
    if node.op == "concat":
        axis = node.attrs["axis"] % len(node.shape)
        pieces = [
            compact(np.broadcast_to(a, p.shape)) for a, p in zip(arrays, node.args, strict=True)
        ]
        common = np.max([piece.shape for piece in pieces], axis=0)
        shapes = [(*common[:axis], part.shape[axis], *common[axis + 1 :]) for part in node.args]
        return compact(np.concatenate(list(map(np.broadcast_to, pieces, shapes)), axis))
    source = np.broadcast_to(arrays[0], node.args[0].shape)
    small = compact(source)
    if small.size == 1:
        return small.reshape((1,) * len(node.shape))
    match node.op:
        case "reshape":
            return compact(source.reshape(node.shape))
        case "permute_dims":
            return small.transpose(permutation(node))
        case "strided_slice":
            return compact(source[tuple(slices(node))])
        case "take":
            axis = node.attrs["axis"]
            return compact(small.take(node.args[1].array, axis, mode="clip"))
    return compact(np.broadcast_to(source, node.shape))
