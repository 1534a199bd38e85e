"""The model as PyTorch runs it, eagerly and in float: the reference for the other engines."""

from functools import partial

import numpy as np
import torch

from qtvm import machine
from qtvm.cache import digest
from qtvm.evaluation.engines import Engine, Runner
from qtvm.frontend.models import Classifier, Instantiate, load_classifier
from qtvm.frontend.settings import ModelSettings


def torch_engine(
    model: Classifier, instantiate: Instantiate | None, batch_size: int, threads: int
) -> Engine:
    return Engine(
        name="torch",
        run=partial(_run_on_copy, _runner(model.network, threads)),
        batch_size=batch_size,
        threads=threads,
        # torch picks its kernels, and so its rounding, by the CPU, the batch and the threads.
        digest=digest(model.digest, machine.describe()["cpu"], str((batch_size, threads))),
        size_bytes=model.size_bytes,
        reopen=partial(_reopen, model.settings, instantiate, threads),
    )


def _runner(network: torch.nn.Module, threads: int) -> Runner:
    torch.set_num_threads(threads)

    @torch.inference_mode()
    def run(images: np.ndarray) -> np.ndarray:
        return network(torch.from_numpy(images)).numpy()

    return run


def _run_on_copy(run: Runner, images: np.ndarray) -> np.ndarray:
    # The engines share the decoded images, and a model may change its input in place.
    return run(images.copy())


def _reopen(settings: ModelSettings, instantiate: Instantiate | None, threads: int) -> Runner:
    return _runner(load_classifier(settings, instantiate).network, threads)
