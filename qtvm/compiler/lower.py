"""From a prepared or realized module to a program of kernels."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tvm

from qtvm.cache import digest
from qtvm.compiler.fallback import scheduled
from qtvm.compiler.placement import channels_last, padding_of, vector_axis
from qtvm.compiler.program import Program, Step
from qtvm.compiler.tensors import Tensors, concat_parts
from qtvm.errors import QtvmError
from qtvm.ir.builder import Rewriter
from qtvm.ir.fusion import Group, partition
from qtvm.ir.graph import Expr, Graph, Node
from qtvm.ir.operators import ANCHORS, LINEAR, VIEWS, compact, is_anchor, permutation, slices
from qtvm.kernels import rows, schedules
from qtvm.kernels.convolution import Convolution
from qtvm.kernels.elementwise import elementwise
from qtvm.kernels.epilogue import Epilogue
from qtvm.kernels.isa import InstructionSet
from qtvm.kernels.matmul import matmul
from qtvm.kernels.pooling import pool
from qtvm.kernels.views import View

# Schedules as records, by the key of the workload that each is for.
Schedules = Mapping[str, Mapping[str, Any]]


class _InlineComposites(Rewriter):
    """Leaves only the anchors' definitions, so that an epilogue is read off the reference."""

    def rewrite(self, node: Node) -> Expr:
        return self.inline(node) if node.definition and node.op not in ANCHORS else self.copy(node)


def kernel_groups(module: tvm.IRModule, *, fuse: bool = True) -> tuple[Graph, list[Group]]:
    graph = Graph(_InlineComposites(Graph(module)).run())
    return graph, partition(graph, fuse_quantize=fuse)


def needs_fallback(group: Group) -> bool:
    anchor = group.anchor
    return bool(
        anchor and not is_anchor(anchor) and anchor.op not in {*VIEWS, "concat", "tuple_item"}
    )


class Lowering:
    def __init__(
        self,
        graph: Graph,
        groups: list[Group],
        isa: InstructionSet,
        threads: int,
        samples: int,
        tuned: Schedules,
    ) -> None:
        self._groups, self._isa, self._threads, self._tuned = groups, isa, threads, tuned
        self._tensors = Tensors(graph, groups, isa, threads, samples)
        self._tuples: dict[Node, list[View]] = {}
        self._defaults: dict[str, Any] = {}

    def run(self) -> Program:
        kernels: dict[str, Callable[[Group, Node], None]] = {
            **dict.fromkeys(LINEAR, self._linear),
            **dict.fromkeys(VIEWS | {"tuple_item"}, self._view),
            **dict.fromkeys(["nn.max_pool", "nn.sum_pool"], self._pool),
            **dict.fromkeys(["nn.layer_norm", "nn.softmax"], self._normalize),
            "concat": self._concat,
            "matmul": self._matmul,
        }
        for group in self._groups:
            if group.anchor is None:
                self._elementwise(group)
            elif needs_fallback(group):
                self._fallback(group.anchor)
            else:
                kernels[group.anchor.op](group, group.anchor)
        return self._tensors.finish()

    def _epilogue(self, group: Group) -> Epilogue:
        """With an anchor, the axis that its vectors run along comes last."""
        tensors, root, anchor = self._tensors, group.root, group.anchor
        output = tensors.destination(root, anchor)
        axis = (
            vector_axis(anchor)
            if anchor
            else output.strides.index(1, 1) - 1
            if 1 in output.strides[1:]
            else -1
        )
        operands = {}
        for node in group.operands:
            if node.is_constant and _is_immediate(node):
                continue
            fetch = tensors.vectors if anchor and not node.is_constant else tensors.view
            operands[node] = fetch(node, axis, len(root.shape)).broadcast(output.shape)
        epilogue = Epilogue(root, anchor, operands, output)
        return epilogue.map(lambda view: channels_last(view, axis)) if anchor else epilogue

    def _input(self, anchor: Node, index: int = 0) -> View:
        axis = vector_axis(anchor)
        return channels_last(
            self._tensors.vectors(anchor.args[index], axis, len(anchor.shape)), axis
        )

    def _elementwise(self, group: Group) -> None:
        epilogue = self._epilogue(group)
        with self._tensors.step(group.root.layer, "elementwise", epilogue.views) as (kernel, _):
            elementwise(kernel, epilogue)

    def _linear(self, group: Group, node: Node) -> None:
        conv = self._convolution(group, node)
        workload = self._workload(conv)
        if workload in self._tuned:
            schedule = schedules.from_record(self._tuned[workload])
        else:
            if workload not in self._defaults:
                self._defaults[workload] = schedules.candidates(conv, self._isa, self._threads)[0]
            schedule = self._defaults[workload]
        views = [*conv.epilogue.views, conv.data]
        with self._tensors.step(node.layer, schedule.algorithm, views) as (kernel, step):
            schedule.emit(kernel, conv)
            step.convolution, step.workload, step.schedule = (
                conv,
                workload,
                schedules.to_record(schedule),
            )
            step.instruction, step.integer = schedule.dot, conv.zero_point is not None
            step.macs, step.bytes = conv.macs, step.bytes + conv.weight.nbytes

    def _convolution(self, group: Group, node: Node) -> Convolution:
        weight, attrs = node.args[1].array, node.attrs
        padding = padding_of(node)
        data = self._tensors.padded(node.args[0], padding) if padding else self._input(node)
        integer = {}
        if node.op.startswith("qnn."):
            integer = {"zero_point": node.args[2].array, "data_range": attrs["data_range"]}
        if node.op.endswith("dense"):
            conv = Convolution(data, weight[:, None, None], self._epilogue(group), **integer)
        else:
            geometry = {key: attrs[key] for key in ("strides", "dilation", "groups")}
            channels_inside = np.ascontiguousarray(weight.transpose(0, 2, 3, 1))
            conv = Convolution(data, channels_inside, self._epilogue(group), **integer, **geometry)
        if conv.zero_point is not None and conv.largest_sum(conv.zero_point) >= 2**31:
            raise QtvmError(f"the int32 sums of layer {node.layer} could overflow")
        return conv.flattened()

    def _workload(self, conv: Convolution) -> str:
        """Everything that decides which schedules are exact, and how fast they run."""
        layout = [
            (view.dtype, view.shape, view.strides) for view in (conv.data, conv.epilogue.output)
        ]
        geometry = conv.weight.shape, conv.strides, conv.dilation, conv.groups
        exact = schedules.exact_methods(conv, self._isa)
        return digest(
            str((layout, geometry, exact, conv.epilogue.operations, self._isa.name, self._threads))
        )[:16]

    def _pool(self, group: Group, node: Node) -> None:
        data, epilogue = self._input(node), self._epilogue(group)
        kind = node.op.removeprefix("nn.")
        with self._tensors.step(node.layer, kind, [*epilogue.views, data]) as (kernel, _):
            pool(kernel, data, epilogue, **node.attrs, maximum=kind == "max_pool")

    def _normalize(self, group: Group, node: Node) -> None:
        data, epilogue = self._input(node), self._epilogue(group)
        affine = [
            self._tensors.view(arg, -1, len(node.shape)).broadcast(data.shape)
            for arg in node.args[1:]
        ]
        with self._tensors.step(
            node.layer, node.op.removeprefix("nn."), [*epilogue.views, data]
        ) as (kernel, step):
            step.integer = False
            if affine:
                rows.layer_norm(kernel, data, affine[0], affine[1], node.attrs["epsilon"], epilogue)
            else:
                rows.softmax(kernel, data, epilogue)

    def _matmul(self, group: Group, node: Node) -> None:
        outer = (self._tensors.samples, *node.shape[:-2])
        left, right = (
            v.broadcast((*outer, *v.shape[-2:])) for v in (self._input(node), self._input(node, 1))
        )
        epilogue = self._epilogue(group)
        with self._tensors.step(node.layer, "matmul", [*epilogue.views, left, right]) as (
            kernel,
            step,
        ):
            matmul(kernel, left, right, epilogue)
            step.instruction, step.integer = self._isa.float_dot.name, False
            step.macs = int(np.prod(epilogue.output.shape)) * left.shape[-1]

    def _view(self, group: Group, node: Node) -> None:
        tensors, shape = self._tensors, (self._tensors.samples, *node.shape)
        match node.op:
            case "tuple_item":
                view = self._tuples[node.args[0]][node.value.index]
            case "reshape":
                view = tensors.reshape(node)
            case "permute_dims":
                view = tensors.view(node.args[0]).transpose([0, *np.add(permutation(node), 1)])
            case "strided_slice":
                view = tensors.view(node.args[0])[:, *slices(node)]
            case "broadcast_to":
                view = tensors.view(node.args[0], rank=len(node.shape)).broadcast(shape)
            case _:
                axis = node.attrs["axis"] % len(node.shape) + 1
                along = [n if i in (0, axis) else 1 for i, n in enumerate(shape)]
                indices = tensors.view(node.args[1]).reshape(along).broadcast(shape)
                view = tensors.view(node.args[0]).take(indices, axis)
        tensors.views[node] = view

    def _concat(self, group: Group, node: Node) -> None:
        parts = concat_parts(node, self._tensors.destination(node))
        for arg, part in zip(node.args, parts, strict=True):
            if (source := self._tensors.view(arg)) != part:
                self._tensors.copy(node, source, part)

    def _fallback(self, node: Node) -> None:
        function, operands, results = scheduled(node, self._isa)
        outputs = [self._tensors.plain(shape, dtype) for shape, dtype in results]
        views = [*map(self._tensors.dense, operands), *outputs]
        step = Step(
            node.layer, f"generic {node.op}", function, [v.storage for v in views], tensors=views
        )
        step.bytes = sum(view.bytes for view in views)
        self._tensors.program.steps.append(step)
        self._tuples[node] = outputs
        self._tensors.views[node] = outputs[0]


def _is_immediate(constant: Node) -> bool:
    """Scalars go into the code. Scales do not, so that layers which differ only there share it."""
    values = compact(constant.array)
    return not constant.shape or (values.size == 1 and values.item() in (0, 1))
