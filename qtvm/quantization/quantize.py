"""The quantizer's entry: a prepared module and samples in, a realized module out."""

from collections.abc import Callable

import tvm

from qtvm.cache import NO_CACHE, Cache
from qtvm.quantization.affine import quantize_affine
from qtvm.quantization.quantized import Quantized
from qtvm.quantization.samples import Samples
from qtvm.quantization.settings import QuantSettings

Dump = Callable[[str, tvm.IRModule], None]


def quantize_module(
    prepared: tvm.IRModule,
    samples: Samples,
    settings: QuantSettings,
    *,
    cache: Cache = NO_CACHE,
    dump: Dump | None = None,
) -> Quantized:
    def stage(name: str, module: tvm.IRModule) -> tvm.IRModule:
        if dump:
            dump(name, module)
        return module

    return quantize_affine(prepared, samples, settings, cache, stage)
