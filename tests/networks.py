"""Small torch networks that between them use every kind of layer."""

import torch
from torch import nn
from torch.nn import functional as F


class Wired(nn.Module):
    def __init__(self, forward, **layers):
        super().__init__()
        self.wiring = forward
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *inputs):
        return self.wiring(self, *inputs)


def conv(inputs, outputs, kernel=1, stride=1, groups=1, activation=nn.ReLU):
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), activation())


def head(channels):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))


def residual():
    def forward(m, x):
        x = F.max_pool2d(m.stem(x), 3, 2, 1)
        x = F.relu(x + m.first(x))
        return m.head(F.relu(m.second(x) + m.shortcut(x)))

    first = nn.Sequential(conv(20, 20, 3), conv(20, 20, 3, activation=nn.Identity))
    second = nn.Sequential(
        conv(20, 16), conv(16, 16, 3, 2, 4), conv(16, 36, activation=nn.Identity)
    )
    shortcut = conv(20, 36, 1, 2, activation=nn.Identity)
    return Wired(
        forward, stem=conv(3, 20, 7), first=first, second=second, shortcut=shortcut, head=head(36)
    )


def mobile():
    def forward(m, x):
        x = m.stem(x)
        y = m.expand(x)
        gate = m.excite(y.mean((2, 3), keepdim=True))
        return m.head(m.last(x + m.project(y * gate)))

    return Wired(
        forward,
        stem=conv(3, 8, 3, activation=nn.Hardswish),
        expand=nn.Sequential(conv(8, 40, activation=nn.ReLU6), conv(40, 40, 5, 1, 40, nn.SiLU)),
        excite=nn.Sequential(nn.Conv2d(40, 6, 1), nn.SiLU(), nn.Conv2d(6, 40, 1), nn.Sigmoid()),
        project=conv(40, 8, activation=nn.Identity),
        last=nn.Sequential(conv(8, 24, activation=nn.GELU), conv(24, 24, 3, 2, 24), conv(24, 12)),
        head=head(12),
    )


def branching():
    """Concatenation, shuffling, splitting, and batch normalization on its own."""

    def forward(m, x):
        x = m.stem(x)
        x = torch.cat([m.left(x), F.avg_pool2d(x, 3, 1, 1), m.right(x)], 1)
        a, b = F.channel_shuffle(x, 2).chunk(2, 1)
        return m.head(m.late(torch.cat([a, m.inner(b)], 1)))

    late = nn.Sequential(
        nn.BatchNorm2d(38), nn.LeakyReLU(0.1), nn.Conv2d(38, 9, (1, 3), padding=(0, 1))
    )
    layers = {"left": conv(12, 16), "right": conv(12, 10, 3), "late": late, "head": head(9)}
    return Wired(forward, stem=conv(3, 12, 3, 2), inner=conv(19, 19, 3), **layers)


def pooling():
    pools = [
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        nn.MaxPool2d((2, 3), 1, 1, dilation=2),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(4, 3, 2, ceil_mode=True, count_include_pad=False),
        nn.AvgPool2d(2, divisor_override=3),
        nn.AdaptiveAvgPool2d((5, 3)),
        nn.AdaptiveMaxPool2d((2, 4)),
        nn.AdaptiveMaxPool2d(1),
    ]
    tails = nn.ModuleList(nn.Sequential(pool, nn.Conv2d(7, 4, 1)) for pool in pools)
    return Wired(
        lambda m, x: [tail(y) for y in [m.stem(x)] for tail in m.tails],
        stem=conv(3, 7, activation=nn.Identity),
        tails=tails,
    )


def decoder():
    """Transposed convolution, resizing and padding."""

    def forward(m, x):
        small = m.down(F.pad(x, (0, 1, 0, 1)))
        up = m.up(F.pad(small, (1, 1, 1, 1), "reflect"))
        up = up + F.interpolate(small, up.shape[2:], mode="bilinear")
        up = m.mix(F.interpolate(up, scale_factor=1.5))
        return F.interpolate(up, (20, 23), mode="bilinear", align_corners=True)

    up = nn.Sequential(nn.ConvTranspose2d(6, 6, (3, 4), 2, 1, (1, 0), groups=2), nn.PReLU(6))
    return Wired(forward, down=nn.Conv2d(3, 6, 3, 4), up=up, mix=nn.Conv2d(6, 5, 3, dilation=2))


def transformer():
    def forward(m, x):
        tokens = m.patches(x).flatten(2).transpose(1, 2)
        q, k, v = m.qkv(m.norm(tokens)).unflatten(-1, (3, 2, 12)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, scale=0.4, is_causal=True)
        tokens = tokens + m.mlp(attended.transpose(1, 2).flatten(2))
        return m.out(m.along(tokens.transpose(1, 2)).mean(2)).softmax(-1)

    return Wired(
        forward,
        patches=nn.Conv2d(3, 24, 5, 5),
        norm=nn.LayerNorm(24),
        qkv=nn.Linear(24, 72),
        mlp=nn.Sequential(nn.Linear(24, 50), nn.GELU(), nn.Linear(50, 24)),
        along=nn.Sequential(nn.Conv1d(24, 8, 3, padding=1), nn.Tanh(), nn.MaxPool1d(2)),
        out=nn.Linear(8, 5),
    )


# Those whose every layer is integer, so that a build equals the reference exactly.
INTEGER = [residual, mobile, branching, pooling, decoder]
ALL = [*INTEGER, transformer]


def seeded(make, size=(29, 34), samples=12):
    """A network with batch statistics that mean something, and images for it."""
    torch.manual_seed(0)
    images = torch.randn(samples, 3, *size) + torch.randn(samples, 3, 1, 1)
    network = make()
    with torch.no_grad():
        for _ in range(20):
            network(images)
    return network.eval(), images.numpy()
