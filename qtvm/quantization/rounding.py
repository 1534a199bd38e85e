"""Turns each layer's weights into integers, and corrects its bias for the error that this makes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
import tvm

from qtvm.ir.builder import Rewriter, constant
from qtvm.ir.graph import Expr, Graph, Node
from qtvm.ir.operators import channel_axis
from qtvm.qnn import ops
from qtvm.quantization.codes import Grid, along_channels, along_weights, grids
from qtvm.quantization.interpreter import operator
from qtvm.quantization.prepare import has_constant_weights, per_channel
from qtvm.quantization.statistics import Statistics
from qtvm.quantization.widths import LayerWidths

INT32_MAX = 2**31 - 1


@dataclass(frozen=True)
class Weights:
    """One layer's weights with the input's scales folded in: they multiply integer codes."""

    layer: Node
    widths: LayerWidths
    input_grid: Grid

    @property
    def input_scale(self) -> np.ndarray:
        return along_weights(self.layer, along_channels(self.layer, self.input_grid.scale))

    @property
    def folded(self) -> np.ndarray:
        return np.asarray(self.layer.args[1].array * self.input_scale)

    def per_output(self, reduce: Callable[..., np.ndarray], values: np.ndarray) -> np.ndarray:
        return reduce(values, axis=tuple(range(1, values.ndim)), keepdims=True)

    def safe_step(self, step: np.ndarray) -> np.ndarray:
        """`step`, raised where the layer's int32 sums could otherwise overflow on some input."""
        grid, count = self.input_grid, self.layer.args[1].array[0].size
        if count * self.widths.largest_weight * grid.high > INT32_MAX:
            below = along_weights(self.layer, along_channels(self.layer, grid.zero_point))
            ends = self.folded * -below, self.folded * (grid.high - below)
            extremes = (self.per_output(np.sum, pick(*ends)) for pick in (np.maximum, np.minimum))
            # However a weight is rounded, it at most doubles or grows by one.
            room = max(INT32_MAX - count * grid.high, INT32_MAX / 2)
            step = np.maximum(step, np.maximum(*map(np.abs, extremes)) / room * 1.001)
        # An all-zero filter has no range to go by.
        return np.where(step > 1e-37, step, 1).astype("float32")


# The integer codes, and the step of each output channel.
Rounded = tuple[np.ndarray, np.ndarray]


def nearest(weights: Weights) -> Rounded:
    folded, largest = weights.folded, weights.widths.largest_weight
    step = weights.safe_step(weights.per_output(np.max, np.abs(folded)) / largest)
    return np.rint(folded / step).clip(-largest, largest), step


def round_weights(
    module: tvm.IRModule,
    statistics: Statistics,
    widths: Mapping[str, LayerWidths],
    method: Callable[[Weights], Rounded] = nearest,
) -> tvm.IRModule:
    """`module` is calibrated. The result simulates the integer model in floats."""
    return RoundWeights(Graph(module), statistics, widths, method).run()


class RoundWeights(Rewriter):
    def __init__(
        self,
        graph: Graph,
        statistics: Statistics,
        widths: Mapping[str, LayerWidths],
        method: Callable[[Weights], Rounded],
    ) -> None:
        super().__init__(graph)
        self._statistics, self._widths, self._method = statistics, widths, method
        self._grids = grids(graph)
        self._mean_errors: dict[Node, np.ndarray] = {}

    def rewrite(self, node: Node) -> Expr:
        if has_constant_weights(node):
            return self._layer(node)
        if node.args and node.args[0] in self._mean_errors:
            bias = node.args[1].array - self._mean_errors[node.args[0]]
            return self.copy(node, [self.tensor(node.args[0]), constant(bias)])
        return self.copy(node)

    def _layer(self, layer: Node) -> Expr:
        data, original = layer.args
        weights = Weights(layer, self._widths[layer.layer], self._grids[data])
        codes, step = self._method(weights)
        error = codes * step / weights.input_scale - original.array
        self._mean_errors[layer] = self._mean_output(layer, error.astype("float32"))
        integers = constant(codes, "int8" if weights.widths.weight_bits <= 8 else "int16")
        rounded = ops.simulated_weight(integers, constant(step), constant(weights.input_scale))
        return self.copy(layer, [self.tensor(data), rounded])

    def _mean_output(self, layer: Node, weight: np.ndarray) -> np.ndarray:
        """A layer is linear, so its mean output is its output on the mean input."""
        mean_input = self._statistics.layers[layer.name].mean_input
        output = operator(layer)(torch.from_numpy(mean_input), torch.from_numpy(weight))
        by_channel = output.movedim(channel_axis(layer), 0).reshape(len(weight), -1).mean(1)
        return per_channel(layer, by_channel.numpy())
