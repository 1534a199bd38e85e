"""Accuracy, latency and integer share of int8 with default settings, model by model.

    python experiments/models.py accuracy DIR             # the presets; DIR holds train/ and val/
    python experiments/models.py accuracy DIR --photos    # calibrated on the embedded photos
    python experiments/models.py speed DIR --others       # architectures that are not presets

Each row is one `python -m qtvm.run`, and further arguments are passed on to it as overrides.
`accuracy` times nothing, so it may share the machine; `speed` scores only a few images.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

PHOTOS = Path(__file__).resolve().parent.parent / "data" / "sample" / "train"
PRESETS = ["resnet18", "resnet50", "mobilenet_v2", "mobilenet_v3_small", "efficientnet_b0"]
OTHERS = [
    "densenet121.tv_in1k",
    "inception_v3.tv_in1k",
    "regnety_002.pycls_in1k",
    "resnext50_32x4d.a1h_in1k",
    "convnext_tiny.fb_in1k",
    "vit_base_patch16_224.augreg2_in21k_ft_in1k",
    "squeezenet1_1",
    "shufflenet_v2_x1_0",
]
OVERRIDES = {
    "accuracy": ["eval.engines=[torch,tvm_quantized]", "eval.timing_seconds=0"],
    "speed": ["data.limit=4", "eval.timing_seconds=0.7", "cache.enabled=false"],
}


def model_overrides(name):
    if name in PRESETS:
        return [f"model={name}"]
    if "." in name:
        return ["model=timm", f"model.name={name}"]
    return ["model=torchvision", f"model.name={name}", "model.pretrained=false"]


def run(overrides):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "qtvm.run", f"hydra.run.dir={folder}", *overrides]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return json.loads(Path(folder, "result.json").read_text())


def accuracy(result):
    torch, int8 = result["engines"]["torch"], result["engines"]["tvm_quantized"]
    macs = [sum(s["macs"] for s in int8["steps"] if s["integer"] is kind) for kind in (True, False)]
    return {
        "Weights": "seeded" if result["model"]["untrained"] else "pretrained",
        "Images": int8["images"],
        "Top-1, float": f"{torch['top1']:.1%}",
        "Top-1, int8": f"{int8['top1']:.1%}",
        "Agreement": f"{int8['agreement']:.1%}",
        "SQNR, dB": f"{int8['sqnr_db']:.1f}",
        "Integer MACs": f"{macs[0] / sum(macs):.1%}",
    }


def speed(result):
    engines, seconds = result["engines"], result["seconds"]
    return {
        **{f"{name}, ms": f"{e['latency_ms']['median']:.2f}" for name, e in engines.items()},
        "fp32 SQNR, dB": f"{engines['tvm_fp32']['sqnr_db']:.0f}",
        "Stock kernels": sum("generic" in s["kernel"] for s in engines["tvm_quantized"]["steps"]),
        "Seconds": ", ".join(f"{stage} {value:.1f}" for stage, value in seconds.items()),
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("measure", choices=OVERRIDES)
    parser.add_argument("root")
    parser.add_argument(
        "--models", nargs="+", default=PRESETS, help="presets, or timm names with a tag"
    )
    parser.add_argument("--others", dest="models", action="store_const", const=OTHERS)
    parser.add_argument("--photos", action="store_true")
    options, extra = parser.parse_known_args()
    overrides = [
        "data=imagenet",
        f"data.root='{options.root}'",
        *OVERRIDES[options.measure],
        *extra,
    ]
    if options.photos:
        overrides.append(f"data.calibration_folder='{PHOTOS}'")
    columns = {"accuracy": accuracy, "speed": speed}[options.measure]
    for number, name in enumerate(options.models):
        row = {"Model": name} | columns(run([*model_overrides(name), *overrides]))
        for cells in [row, ["---"] * len(row)] * (number == 0) + [row.values()]:
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
