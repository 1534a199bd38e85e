"""What this machine can do at best: the roofline that the report measures each layer against."""

from dataclasses import dataclass

import numpy as np

from qtvm.compiler.build import link_model
from qtvm.compiler.driver import Driver
from qtvm.compiler.memory import plan_memory
from qtvm.compiler.program import Program, Step
from qtvm.compiler.targets import Target
from qtvm.kernels import tir
from qtvm.kernels.dots import Dot
from qtvm.kernels.kernel import Kernel
from qtvm.kernels.tile import Tile, depth_step, tile_shapes

DEPTH, REPEATS = 64, 40_000
# Larger than a core's own caches, and like a model's weights, which the last level may hold.
STREAMED_BYTES = 16 << 20


@dataclass(frozen=True)
class Peaks:
    macs_per_second: dict[str, float]
    bytes_per_second: float


def measure_peaks(target: Target) -> Peaks:
    """With every thread of the target at work."""
    dots = (*target.isa.dots, target.isa.float_dot)
    program = Program([], [], [*(_multiplies(target, dot) for dot in dots), _stream(target)])
    model = link_model(
        Driver(program, plan_memory(program), target.isa, target.threads), target, [], []
    )
    *rates, bandwidth = (
        (s.macs or s.bytes) / t for s, t in zip(program.steps, model.profile(), strict=True)
    )
    return Peaks({dot.name: rate for dot, rate in zip(dots, rates, strict=True)}, bandwidth)


def _multiplies(target: Target, dot: Dot) -> Step:
    """The best register tile, on operands that stay in the first-level cache."""
    kernel, lanes = Kernel(target.isa, target.threads), target.isa.lanes
    shapes = tile_shapes(target.isa, dot, 8, 4 * lanes)
    shape = min(shapes, key=lambda s: s.cycles(DEPTH) / (s.pixels * s.vectors))
    width, step = shape.vectors * lanes, depth_step(dot, DEPTH)
    data = kernel.table(np.ones(2 * shape.pixels * DEPTH, dot.data))
    weights = kernel.table(np.ones(2 * width * DEPTH, dot.weight))
    tile = Tile.zeros(kernel, shape)
    with kernel.loop(REPEATS * DEPTH // step) as i:
        k = kernel.let(i * step & (DEPTH - 1))
        tile.step(
            step,
            lambda pixel, n: tir.load(data, k + pixel * DEPTH, n),
            lambda group, start, n: tir.load(weights, (k + group * dot.group) * width + start, n),
        )
    sink = kernel.scratch(dot.accumulator, shape.pixels * width)
    kernel.store(sink, 0, tir.concat([value for row in tile.results() for value in row]))
    macs = target.threads * REPEATS * DEPTH * shape.pixels * width
    return Step(dot.name, "peak", kernel.function(), kernel.storages, macs=macs)


def _stream(target: Target) -> Step:
    kernel, lanes = Kernel(target.isa, target.threads), 4 * target.isa.lanes
    source = kernel.table(np.ones(STREAMED_BYTES // 4, "float32"))
    total = kernel.register(tir.load(source, 0, lanes))
    with kernel.grid(STREAMED_BYTES // 4 // lanes) as (i,):
        total.set(total.get() + tir.load(source, i * lanes, lanes))
    kernel.store(kernel.scratch("float32", lanes), 0, total.get())
    return Step("stream", "peak", kernel.function(), kernel.storages, bytes=STREAMED_BYTES)
