"""Offsets for a program's storages: constants end to end, activations sharing one arena."""

from dataclasses import dataclass

from qtvm.compiler.program import Program
from qtvm.kernels.tile import round_up
from qtvm.kernels.views import SLACK_BYTES, Storage

# Two cache lines, because cores fetch them in pairs.
ALIGNMENT = 128


@dataclass(frozen=True)
class MemoryPlan:
    offsets: dict[Storage, int]
    weight_bytes: int
    activation_bytes: int
    # For one thread.
    scratch_bytes: int


def plan_memory(program: Program) -> MemoryPlan:
    first: dict[Storage, int] = {}
    last: dict[Storage, int] = {}
    for i, step in enumerate(program.steps):
        for storage in step.storages:
            first.setdefault(storage, i)
            last[storage] = i

    offsets: dict[Storage, int] = {}
    # In the order of use, so that a kernel which prefetches past its end fetches the next one's.
    weight_bytes = _end_to_end([s for s in first if s.kind == "constant"], offsets)
    scratches = ([s for s in step.storages if s.kind == "scratch"] for step in program.steps)
    scratch_bytes = max((_end_to_end(storages, offsets) for storages in scratches), default=0)

    placed: list[Storage] = []
    for storage in sorted((s for s in first if s.kind == "arena"), key=lambda s: -s.bytes):
        alive = [s for s in placed if first[s] <= last[storage] and first[storage] <= last[s]]
        offset = 0
        for other in sorted(alive, key=offsets.__getitem__):
            if offset + storage.bytes > offsets[other]:
                offset = max(offset, round_up(offsets[other] + other.bytes, ALIGNMENT))
        offsets[storage] = offset
        placed.append(storage)
    end = max((offsets[storage] + storage.bytes for storage in placed), default=0)
    return MemoryPlan(offsets, weight_bytes, round_up(end, ALIGNMENT) + SLACK_BYTES, scratch_bytes)


def _end_to_end(storages: list[Storage], offsets: dict[Storage, int]) -> int:
    end = 0
    for storage in storages:
        offsets[storage] = end
        end += round_up(storage.bytes, ALIGNMENT)
    return end + SLACK_BYTES
