"""Operators with no kernel of ours: TVM's own definition, made parallel and vectorized."""

from contextlib import suppress

import tvm
from tvm import relax, s_tir, tirx

from qtvm.compiler.stock import isolate
from qtvm.errors import QtvmError
from qtvm.ir.graph import Graph, Node, Shape
from qtvm.kernels.isa import InstructionSet


def scheduled(
    node: Node, isa: InstructionSet
) -> tuple[tirx.PrimFunc, list[Node], list[tuple[Shape, str]]]:
    """The function, the nodes that it reads, and the shape and dtype of each result."""
    module = relax.transform.LegalizeOps()(isolate(node))
    graph = Graph(module)
    calls = [inner for inner in graph if inner.op not in ("tuple", "tuple_item")]
    if [call.op for call in calls] != ["call_tir"]:
        raise QtvmError(f"cannot compile the operator {node.op} in layer {node.layer}")
    (call,) = calls
    operands = [arg if arg.is_constant else node.args[graph.inputs.index(arg)] for arg in call.args]
    types = [call.expr.ty] if call.is_tensor else call.expr.ty.fields
    results = [(tuple(map(int, ty.shape)), str(ty.dtype)) for ty in types]
    return _schedule(module[call.value.args[0]], isa.lanes), operands, results


def _schedule(function: tirx.PrimFunc, lanes: int) -> tirx.PrimFunc:
    schedule = s_tir.Schedule(tvm.IRModule({"main": function}))
    # Scans and external calls have no blocks that could be reordered; they stay as they are.
    with suppress(s_tir.ScheduleError):
        for block in schedule.get_child_blocks(schedule.get_sblock("root")):
            with suppress(s_tir.ScheduleError):
                _spread(schedule, block, lanes)
    return schedule.mod["main"]


def _spread(schedule: s_tir.Schedule, block: object, lanes: int) -> None:
    """Threads take the outer spatial loops, and a vector takes the last, inside any reduction."""
    loops, axes = schedule.get_loops(block), schedule.get(block).iter_vars
    if len(loops) != len(axes):
        return
    is_spatial = [axis.iter_type == tirx.IterVar.DataPar for axis in axes]
    spatial = [loop for loop, keep in zip(loops, is_spatial, strict=True) if keep]
    reduced = [loop for loop, keep in zip(loops, is_spatial, strict=True) if not keep]
    if not spatial:
        return
    extent = int(schedule.get(spatial[-1]).extent)
    width = max(n for n in range(1, 2 * lanes + 1) if extent % n == 0)
    outer, inner = schedule.split(spatial.pop(), [None, width])
    schedule.reorder(*spatial, outer, *reduced, inner)
    schedule.parallel(schedule.fuse(*spatial, outer))
    schedule.vectorize(inner)
