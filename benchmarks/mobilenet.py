"""MobileNetV3-Large with seeded weights, as neither Transformers nor the hub's usual loaders have it."""

import torch
from torch import Tensor, nn

# Each block's window, inner channels, outputs and stride, and whether it has a gate and a hard swish.
BLOCKS = [
    (3, 16, 16, 1, 0, 0), (3, 64, 24, 2, 0, 0), (3, 72, 24, 1, 0, 0), (5, 72, 40, 2, 1, 0), (5, 120, 40, 1, 1, 0),
    (5, 120, 40, 1, 1, 0), (3, 240, 80, 2, 0, 1), (3, 200, 80, 1, 0, 1), (3, 184, 80, 1, 0, 1), (3, 184, 80, 1, 0, 1),
    (3, 480, 112, 1, 1, 1), (3, 672, 112, 1, 1, 1), (5, 672, 160, 2, 1, 1), (5, 960, 160, 1, 1, 1),
    (5, 960, 160, 1, 1, 1),
]  # fmt: skip


def _normed(inputs: int, outputs: int, window: int = 1, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, window, stride, window // 2, groups=groups, bias=False)
    return [convolution, nn.BatchNorm2d(outputs, momentum=1.0)]


class Gate(nn.Sequential):
    def __init__(self, channels: int) -> None:
        narrow = -(-channels // 32) * 8
        layers = nn.Conv2d(channels, narrow, 1), nn.ReLU(), nn.Conv2d(narrow, channels, 1), nn.Hardsigmoid()
        super().__init__(nn.AdaptiveAvgPool2d(1), *layers)

    def forward(self, x: Tensor) -> Tensor:
        gated: Tensor = super().forward(x) * x  # type: ignore[no-untyped-call]
        return gated


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = super().forward(x) + x  # type: ignore[no-untyped-call]
        return total


def mobilenet_v3() -> nn.Module:
    """Its batch norms see one batch, so that values keep a usual size."""
    torch.manual_seed(0)
    layers = [*_normed(3, 16, 3, 2), nn.Hardswish(inplace=True)]
    inputs = 16
    for window, inner, outputs, stride, is_gated, is_hard in BLOCKS:
        activation = nn.Hardswish if is_hard else nn.ReLU
        block = [*_normed(inputs, inner), activation(inplace=True)] if inner != inputs else []
        block += [*_normed(inner, inner, window, stride, inner), activation(inplace=True)]
        gate = Gate(inner)  # made for every block, since the seeded weights after it depend on that
        if is_gated:
            block.append(gate)
        kind = Residual if (inputs, stride) == (outputs, 1) else nn.Sequential
        layers.append(kind(*block, *_normed(inner, outputs)))
        inputs = outputs
    layers += [*_normed(160, 960), nn.Hardswish(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(960, 1280), nn.Hardswish(inplace=True), nn.Linear(1280, 1000))
    with torch.no_grad():
        model(torch.randn(4, 3, 224, 224))
    return model.eval()
