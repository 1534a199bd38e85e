"""An engine is one way to run the model: torch, or a TVM build."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Runner = Callable[[np.ndarray], Any]


@dataclass(frozen=True)
class Engine:
    name: str
    # Takes exactly `batch_size` images and returns their logits.
    run: Runner
    batch_size: int
    threads: int
    # Changes with anything that may change the logits.
    digest: str
    size_bytes: int
    # A picklable call that makes `run` again in another process.
    reopen: Callable[[], Runner]
    # A TVM build's kernels, as CompiledModel.steps lists them.
    steps: list[dict[str, Any]] = field(default_factory=list)

    @property
    def is_float(self) -> bool:
        return self.name != "tvm_quantized"


def run_in_batches(run: Runner, images: np.ndarray, batch_size: int) -> np.ndarray:
    """The logits of any number of images, from a model that takes one batch size."""
    starts = range(0, len(images), batch_size)
    logits = [run(filled(images[start : start + batch_size], batch_size)) for start in starts]
    return np.concatenate(logits)[: len(images)]


def filled(images: np.ndarray, batch_size: int) -> np.ndarray:
    """A short batch made whole by repeating its images."""
    return images if len(images) == batch_size else images[np.arange(batch_size) % len(images)]
