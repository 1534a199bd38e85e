"""The default scheme's stages, in order."""

import tvm

from qtvm.cache import Cache, digest
from qtvm.errors import QtvmError
from qtvm.ir.graph import Graph
from qtvm.ir.module import fingerprint
from qtvm.quantization import affine_rules
from qtvm.quantization.annotate import annotate
from qtvm.quantization.calibrate import calibrate
from qtvm.quantization.codes import QUANTIZER
from qtvm.quantization.quantized import Quantized, Stage
from qtvm.quantization.realize import realize
from qtvm.quantization.rounding import round_weights
from qtvm.quantization.samples import Samples
from qtvm.quantization.settings import QuantSettings
from qtvm.quantization.statistics import Statistics, collect
from qtvm.quantization.widths import EDGE_BITS, LayerWidths, edge_layers, layer_widths


def quantize_affine(
    prepared: tvm.IRModule, samples: Samples, settings: QuantSettings, cache: Cache, stage: Stage
) -> Quantized:
    graph = Graph(prepared)
    widths = layer_widths(graph, settings)
    if not widths:
        raise QtvmError("the model has no convolution or linear layer to quantize")
    annotated = stage("annotate", annotate(prepared, widths))
    statistics = _statistics(prepared, Graph(annotated), samples, cache)
    calibrated = stage("calibrate", calibrate(annotated, statistics, widths, settings.calibration))
    simulated = stage("round", round_weights(calibrated, statistics, widths))
    realized = stage("realize", realize(simulated, affine_rules.RULES))
    return Quantized(
        realized, simulated, prepared, list(widths.values()), _notes(graph, widths, settings)
    )


def _statistics(
    prepared: tvm.IRModule, annotated: Graph, samples: Samples, cache: Cache
) -> Statistics:
    """Keyed by where the quantizers are, not by their widths, so that a sweep shares them."""
    places = [(node.name, node.args[1].shape) for node in annotated if node.op == QUANTIZER]
    key = digest(fingerprint(prepared), samples.digest, str(places))
    return Statistics.from_bytes(
        cache.fetch("statistics", key, lambda: collect(annotated, samples).to_bytes())
    )


def _notes(graph: Graph, widths: dict[str, LayerWidths], settings: QuantSettings) -> list[str]:
    notes = []
    kept = sorted({n.layer for n in edge_layers(graph) if not settings.overrides(n.layer)})
    if kept and min(settings.weight_bits, settings.activation_bits) < EDGE_BITS:
        names = ", ".join(kept)
        notes.append(f"The first and last layers ({names}) keep at least {EDGE_BITS} bits.")
    if any(16 in (layer.weight_bits, layer.activation_bits) for layer in widths.values()):
        notes.append("16-bit operands use as much of their range as keeps every sum within int32.")
    return notes
