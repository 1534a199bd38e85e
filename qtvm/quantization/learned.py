"""Learned rounding: block by block, gptq on the quantized activations and then gradient descent.

The descent moves the codes, the steps, the biases and the scales of narrow activations. A block
keeps what it has learned only if that lowers its error on samples that were held out.
"""

import time
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from qtvm.ir.graph import Graph, Node
from qtvm.quantization.annotate import BYTE
from qtvm.quantization.codes import QUANTIZER, grids, moved_operands, readers
from qtvm.quantization.gptq import Walk, install
from qtvm.quantization.prepare import has_constant_weights
from qtvm.quantization.reconstruction import Block, Layer
from qtvm.quantization.rounding import Fitted, Weights
from qtvm.quantization.samples import Samples
from qtvm.quantization.statistics import Statistics
from qtvm.quantization.streams import Stacked, hold_out, input_chunks

MIN_CALLS, MAX_CALLS = 256, 1024
HELD_OUT_EVERY, CHECKED_CALLS = 10, 32
MIN_LAYERS, MAX_LAYERS = 2, 8


def learn(
    graph: Graph,
    layers: Sequence[Weights],
    samples: Samples,
    statistics: Statistics,
    steps: int,
    seconds: float,
) -> Fitted:
    deadline = time.monotonic() + seconds
    # The caller may have switched gradients off.
    with torch.inference_mode(False):
        return _Learner(graph, layers, samples, statistics, steps).run(deadline)


class _Learner:
    def __init__(
        self,
        graph: Graph,
        layers: Sequence[Weights],
        samples: Samples,
        statistics: Statistics,
        steps: int,
    ) -> None:
        self._model, self._statistics, self._steps = Stacked(graph), statistics, steps
        self._layers = {weights.layer: weights for weights in layers}
        narrow = {
            w.layer for w in layers if min(w.widths.weight_bits, w.widths.activation_bits) < 8
        }
        # Beside narrow layers, those of 8 bits have too little error to be worth the time.
        self._trained = narrow or set(self._layers)
        fitting, held_out = hold_out(graph, samples, HELD_OUT_EVERY, MAX_CALLS)
        self._walk = Walk(self._model, input_chunks(graph, fitting, max(len(fitting), MIN_CALLS)))
        self._check = Walk(self._model, input_chunks(graph, held_out, CHECKED_CALLS))
        self._fitted, self._steps_cut = Fitted(), 0

    def run(self, deadline: float) -> Fitted:
        blocks = list(_blocks(self._model, self._trained))
        left = sum(not self._trained.isdisjoint(block) for block in blocks)
        total = left * self._steps
        with tqdm(total=total, desc="Learning to round", leave=False, disable=None) as progress:
            for nodes, following in zip(blocks, [*blocks[1:], [None]], strict=True):
                # Blocks differ in cost, so one may take twice its share of the time that is left.
                now = time.monotonic()
                self._block(
                    nodes, following[0], now + (deadline - now) * 2 / max(left, 2), progress
                )
                left -= not self._trained.isdisjoint(nodes)
        if self._steps_cut:
            self._fitted.notes.append(
                f"quant.rounding_seconds stopped learning {self._steps_cut} of {total} steps "
                "short, so the result depends on this machine's speed."
            )
        return self._fitted

    def _block(self, nodes: list[Node], stop: Node | None, deadline: float, progress: tqdm) -> None:
        walk, check, layers = self._walk, self._check, []
        start = walk.rounded.fork() if self._trained.intersection(nodes) else None
        for weights in (self._layers[node] for node in nodes if node in self._layers):
            rounded, unrounded = walk.fit(weights, stop)
            self._fitted.layers[weights.number] = rounded
            install(self._model, weights, rounded)
            layers.append(Layer(weights, rounded, unrounded))
        if start:
            walk.rounded = start
            walk.exact.advance(stop)
            check.exact.advance(stop)
            outputs = [n for n in nodes if n in check.exact.chunks[0] and n.dtype == "float32"]
            importance = {node: self._importance(node) for node in outputs}
            block = Block(self._model, nodes, layers, filter(_is_learned, nodes), importance)
            before = block.error(check.rounded.chunks, check.exact.chunks)
            self._train(block, deadline, progress)
            after = block.error(check.rounded.chunks, check.exact.chunks)
            if after < before:
                self._keep(block)
        walk.advance(stop)
        check.advance(stop)

    def _train(self, block: Block, deadline: float, progress: tqdm) -> None:
        steps = block.train(self._walk.rounded.chunks, self._walk.exact.chunks, self._steps)
        for done, _ in enumerate(steps, 1):
            progress.update()
            if time.monotonic() > deadline:
                self._steps_cut += self._steps - done
                progress.update(self._steps - done)
                break

    def _keep(self, block: Block) -> None:
        for layer in block.layers:
            self._fitted.layers[layer.weights.number] = rounded = layer.rounded()
            install(self._model, layer.weights, rounded)
        for node, widening in block.widenings.items():
            self._fitted.widenings[node.name] = factor = float(widening.detach().exp())
            self._model.constants[node.args[1]] = self._model.constants[node.args[1]] * factor

    def _importance(self, node: Node) -> Tensor:
        """Each channel's effect on the model's outputs, where calibration has measured it."""
        if node.op != QUANTIZER:
            return torch.ones(())
        sensitivity = self._statistics.tensors[node.name].sensitivity
        return torch.from_numpy(sensitivity / sensitivity.mean()).reshape(node.args[1].shape)


def _is_learned(node: Node) -> bool:
    """Not where a layer reads it concatenated with others: its codes need their ratios kept."""
    if node.op != QUANTIZER or node.attrs["high"] >= BYTE:
        return False
    reached = readers(node, np.zeros(node.args[1].shape))
    return all(channels is not None and channels.min() == 0 for _, _, channels in reached)


def _blocks(model: Stacked, trained: set[Node]) -> Iterator[list[Node]]:
    """Runs of nodes that end where one stored tensor is all that is left, as residual blocks do.

    Where skip connections are too long for that, they end before a layer.
    """
    quantized, live = grids(model.graph), set(model.graph.inputs)
    block: list[Node] = []
    for node in model.variable_nodes:
        count = len(trained.intersection(block))
        if block and all(value.is_tensor for value in live):
            last = block[-1]
            is_stored = last in quantized or len(last.users) > 1
            is_waist = live == {last} and is_stored and not moved_operands(node)
            is_overdue = count >= MAX_LAYERS and has_constant_weights(node)
            if (is_waist and not 0 < count < MIN_LAYERS) or is_overdue:
                yield block
                block = []
        block.append(node)
        live = {value for value in live if value.users and value.users[-1] is not node} | {node}
    yield block
