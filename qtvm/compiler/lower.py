"""From a prepared or realized module to a program of kernels."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import tvm

from qtvm.cache import digest
from qtvm.compiler import fallback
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
from qtvm.kernels.views import Storage, View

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


def takes_trace(group: Group, samples: int) -> bool:
    """Whether MetaSchedule may schedule the anchor's own definition, which is for one sample."""
    anchor = group.anchor
    if anchor is None or not is_anchor(anchor):
        return needs_fallback(group)
    return anchor.op not in LINEAR and anchor.args[0].dtype == "float32" and samples == 1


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
        self._chosen: dict[str, Any] = {}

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
            elif takes_trace(group, self._tensors.samples):
                self._operator(group, group.anchor, kernels.get(group.anchor.op))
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
        record = self._tuned.get(workload)
        if fallback.is_traced(record) and self._traced_linear(node, conv, workload):
            return
        if workload not in self._chosen:
            # A record is trusted only while it is among the schedules that are exact here.
            ranked = schedules.candidates(conv, self._isa, self._threads)
            tuned = (s for s in ranked if record and schedules.to_record(s) == record)
            self._chosen[workload] = next(tuned, ranked[0])
        schedule = self._chosen[workload]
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

    def _operator(
        self, group: Group, node: Node, kernel: Callable[[Group, Node], None] | None
    ) -> None:
        """TVM's definition under a tuned trace; else our kernel; else the definition by rule."""
        tensors, steps = self._tensors, self._tensors.program.steps
        first, workload = len(steps), fallback.operator_workload(node, self._isa, self._threads)
        record, function = self._tuned.get(workload), None
        if record or needs_fallback(group):
            definition = fallback.define_operator(node)
            function = definition.replayed(record)
        schedule = dict(record) if record and function else None
        if kernel and not function and not needs_fallback(group):
            kernel(group, node)
        else:
            function = function or definition.spread(self._isa.lanes, self._threads)
            outputs = [tensors.plain(shape, dtype) for shape, dtype in definition.results]
            self._generic(node, function, [*map(tensors.dense, definition.operands), *outputs])
            if needs_fallback(group):
                self._tuples[node], tensors.views[node] = outputs, outputs[0]
            else:
                result = channels_last(outputs[0], vector_axis(node))
                self._finish(node, self._epilogue(group), result)
        for step in steps[first:]:
            step.workload, step.schedule = workload, schedule

    def _traced_linear(self, node: Node, conv: Convolution, workload: str) -> bool:
        """MetaSchedule's loops for the sums, and then our epilogue. False if they do not apply."""
        if conv.zero_point is not None:
            return False
        definition = fallback.define_convolution(conv, self._isa.lanes)
        if not (function := definition.replayed(self._tuned[workload])):
            return False
        data, weights = definition.operands
        if data.storage.is_foreign:  # and so not aligned as TVM's functions demand
            aligned = View.dense(replace(data.storage, kind="arena"), data.shape)
            data = self._tensors.copy(node, data, aligned)
        ((shape, dtype),) = definition.results
        sums = View.dense(Storage("arena", dtype, prod(shape)), (1, *shape))
        step = self._generic(node, function, [data, weights, sums])
        step.instruction, step.macs = self._isa.float_dot.name, conv.macs
        for part in (step, self._finish(node, conv.epilogue, sums.reshape(conv.shape))):
            part.workload, part.schedule = workload, dict(self._tuned[workload])
        return True

    def _generic(self, node: Node, function: tvm.tirx.PrimFunc, views: list[View]) -> Step:
        storages = [view.storage for view in views]
        step = Step(node.layer, f"generic {node.op}", function, storages, tensors=views)
        step.bytes = sum(view.bytes for view in views)
        self._tensors.program.steps.append(step)
        return step

    def _finish(self, anchor: Node, epilogue: Epilogue, result: View) -> Step:
        """An epilogue as a kernel of its own, for an anchor that has stored its `result`."""
        epilogue = replace(epilogue, anchor=None, operands={**epilogue.operands, anchor: result})
        with self._tensors.step(anchor.layer, "elementwise", epilogue.views) as (kernel, step):
            elementwise(kernel, epilogue)
        return step


def _is_immediate(constant: Node) -> bool:
    """Scalars go into the code. Scales do not, so that layers which differ only there share it."""
    values = compact(constant.array)
    return not constant.shape or (values.size == 1 and values.item() in (0, 1))
