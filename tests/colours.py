"""A tiny classifier that really works, and its dataset: it names an image's main colour."""

import os

import numpy as np
import torch
from PIL import Image

# In the order of the logits, which is also their sorted order.
COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}


class ColourNet(torch.nn.Module):
    def __init__(self, gain=1.0, crash=False):
        super().__init__()
        if crash:
            os.abort()
        self.gain = gain
        self.stem = torch.nn.Conv2d(3, 8, 3, padding=1)
        self.body = torch.nn.Conv2d(8, 8, 3, stride=2, padding=1)
        self.head = torch.nn.Linear(8, 3)
        with torch.no_grad():
            for parameter in self.parameters():
                parameter *= 0.1
            self.stem.weight[:3, :, 1, 1] += torch.eye(3).flip(0)
            self.body.weight[:, :, 1, 1] += torch.eye(8)
            self.head.weight[:, :3] += torch.eye(3)

    def forward(self, x):
        x = self.body(self.stem(x).relu()).relu()
        return self.head(x.mean((2, 3))) * self.gain


def write_dataset(root, per_class=7):
    generator = np.random.default_rng(0)
    for split in ("train", "val"):
        for name, colour in COLOURS.items():
            (root / split / name).mkdir(parents=True)
            for number in range(per_class):
                pixels = generator.normal(colour, 40, (20, 24, 3)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(root / split / name / f"{name}{number}.png")
    return root


def overrides(root):
    return [
        *("model=custom", "model.factory._target_=tests.colours.ColourNet", "model.image_size=16"),
        *("data=imagenet", f"data.root={root}", "data.calibration_images=6"),
        *("eval.timing_seconds=0", "target.threads=1"),
    ]
