"""Padding, written by the kernel that produces a tensor, around the pixels that it stores."""

from dataclasses import dataclass

import numpy as np

from qtvm.kernels import tir
from qtvm.kernels.elementwise import along
from qtvm.kernels.kernel import Kernel
from qtvm.kernels.tir import Index
from qtvm.kernels.views import View


@dataclass(frozen=True)
class Border:
    """The rim of `image` [..., rows, columns, channels], and the value of each channel there."""

    image: View
    # top, left, bottom, right
    widths: tuple[int, ...]
    values: np.ndarray

    def fill(self, kernel: Kernel) -> None:
        """Each thread fills the rows that it will most likely read."""
        *outer, height, width, channels = self.image.shape
        top, left, bottom, right = self.widths
        stored = (self.values + self.image.shift).astype(self.image.storage.dtype)
        pixel = kernel.table(stored)

        with kernel.grid(*outer, height) as (*point, y):
            row = kernel.at(self.image, [*point, y, 0, 0])

            def fill_columns(start: int, stop: int) -> None:
                def copy(channel: Index, count: int) -> None:
                    values = kernel.let(tir.load(pixel, channel, count))
                    with kernel.loop(stop, start) as x:
                        kernel.store(row.buffer, row.offset((x, channel)), values)

                if stop > start:
                    along(kernel, channels, 4 * kernel.isa.lanes // stored.itemsize, copy)

            fill_columns(0, left)
            fill_columns(width - right, width)
            y = tir.index(y)
            with kernel.when(tir.tirx.Or(y < top, y >= height - bottom)):
                fill_columns(left, width - right)
