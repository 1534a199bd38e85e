"""The Python interface."""

from collections.abc import Iterable
from dataclasses import fields, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
import tvm

from qtvm.compiler.build import build_module
from qtvm.compiler.model import CompiledModel
from qtvm.compiler.targets import resolve_target
from qtvm.errors import QtvmError
from qtvm.frontend.pytorch import import_model
from qtvm.ir.graph import Graph
from qtvm.quantization.faithfulness import require_faithful
from qtvm.quantization.prepare import prepare
from qtvm.quantization.quantize import Quantized, quantize_module
from qtvm.quantization.samples import Samples, as_arrays
from qtvm.quantization.settings import QuantSettings


def quantize(
    model: torch.nn.Module | tvm.IRModule, batches: Iterable[Any], **settings: Any
) -> Quantized:
    """Calibrate `model` on `batches` and realize it in integers.

    A batch is an array or a tensor, or a tuple with one for each of the model's inputs; its first
    axis counts the samples. `settings` are the fields of `QuantSettings`, such as `weight_bits`.
    """
    known = [field.name for field in fields(QuantSettings)]
    if unknown := sorted(settings.keys() - known):
        raise QtvmError(f"unknown setting {unknown[0]}; there are {', '.join(known)}")
    chosen = QuantSettings(**settings)
    if isinstance(batches, np.ndarray | torch.Tensor):
        raise QtvmError("batches must be an iterable of batches; for a single one, pass [batch]")
    remaining = map(as_arrays, batches)
    if (first := next(remaining, None)) is None:
        raise QtvmError("there is no calibration data")
    if isinstance(model, torch.nn.Module):
        prepared = prepare(import_model(model, first))
        require_faithful(prepared, model, first)
    else:
        prepared = prepare(_require_module(model))
    quantized = quantize_module(prepared, Samples(chain([first], remaining)), chosen)
    return replace(quantized, batch_size=len(first[0]))


def build(
    model: Quantized | tvm.IRModule,
    target: str = "host",
    *,
    batch_size: int | None = None,
    threads: int | None = None,
    cpu: str | None = None,
    intrinsic: str = "auto",
) -> CompiledModel:
    """Compile what `quantize` returned, or a float Relax module such as its `prepared`."""
    resolved = resolve_target(target, cpu=cpu, intrinsic=intrinsic, threads=threads)
    if isinstance(model, Quantized):
        module, default = model.module, model.batch_size
    else:
        module, default = prepare(_require_module(model)), None
    rows = Graph(module).inputs[0].shape[0]
    batch_size = (default or rows) if batch_size is None else batch_size
    if batch_size % rows:
        raise QtvmError(f"the module takes {rows} samples at once, so not a batch of {batch_size}")
    return build_module(module, resolved, batch_size=batch_size // rows)


def _require_module(model: object) -> tvm.IRModule:
    if not isinstance(model, tvm.IRModule):
        raise QtvmError(
            f"cannot take a {type(model).__name__} here; see the docstring for what can"
        )
    return model
