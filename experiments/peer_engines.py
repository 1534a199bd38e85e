"""How each peer quantizes and runs a model, with its telemetry off."""

import os
import sys
from pathlib import Path

import numpy as np

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "NNCF_CI": "1"}
sys.modules["openvino_telemetry"] = None


def export_onnx(model, example, path):
    import torch

    free_axes = {"x": {0: "batch", 2: "height", 3: "width"}}
    arguments = (torch.from_numpy(example),)
    torch.onnx.export(
        model, arguments, path, input_names=["x"], dynamic_axes=free_axes, dynamo=False
    )


def quantize_onnxruntime(source, images, target):
    """Static QDQ, per channel, unsigned activations and signed weights."""
    import onnxruntime
    from onnxruntime import quantization

    onnxruntime.disable_telemetry_events()
    feeds = ({"x": image[None]} for image in images)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    quantization.quant_pre_process(source, target, skip_symbolic_shape=True)
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        target, target, Reader(), per_channel=True, activation_type=unsigned
    )


def quantize_openvino(source, images, target):
    """NNCF's defaults."""
    import nncf
    import openvino

    model = openvino.convert_model(source, input=[1, *images.shape[1:]])
    dataset = nncf.Dataset([image[None] for image in images])
    quantized = nncf.quantize(model, dataset, subset_size=len(images))
    openvino.save_model(quantized, target, compress_to_fp16=False)


def open_onnxruntime(path: Path, batch: np.ndarray, threads: int):
    import onnx
    import onnxruntime
    from onnxruntime.tools.onnx_model_utils import make_input_shape_fixed

    onnxruntime.disable_telemetry_events()
    model = onnx.load(path)
    make_input_shape_fixed(model.graph, "x", list(batch.shape))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, {"x": batch})


def open_openvino(path: Path, batch: np.ndarray, threads: int):
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape(list(batch.shape))
    options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    # Without the hint it runs whatever is not integer in bfloat16.
    options["INFERENCE_PRECISION_HINT"] = "f32"
    request = core.compile_model(model, "CPU", options).create_infer_request()
    return lambda: request.infer(batch, share_inputs=True, share_outputs=True)


def open_qtvm(path: Path, batch: np.ndarray, threads: int):
    sys.modules["torch"] = None  # TVM would import it, for nothing
    import qtvm

    model = qtvm.load(path)
    return lambda: model(batch)
