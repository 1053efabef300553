"""The problems on which kernelgen is compared with other libraries. Matmul sizes are m×n×k."""

from collections.abc import Iterator
from typing import Any, NamedTuple

RELU = [{"op": "relu"}]
GELU = [{"op": "gelu_erf"}]


class Case(NamedTuple):
    name: str
    config: dict[str, Any]
    sizes: dict[str, int]  # the values of its runtime sizes


class Suite(NamedTuple):
    title: str
    cases: list[Case]
    threads: tuple[int, ...] = (1, 2)


def matmul(label: str, m: int, n: int, k: int, **fields: Any) -> Case:
    return Case(f"{label.strip()} {m}×{n}×{k}".strip(), {"op": "matmul", "m": m, "n": n, "k": k, **fields}, {})


def linear(label: str, m: int, n: int, k: int, **fields: Any) -> Case:
    return matmul(label, m, n, k, **{"weights": {"const": True}, "bias": "f32"} | fields)


def any_rows(case: Case) -> Case:
    """Return the same product for a kernel that learns m at the call."""
    return Case(case.name, case.config | {"m": None}, {"m": case.config["m"]})


def brgemm(count: int, m: int, n: int, k: int) -> Case:
    return Case(f"brgemm, {count} of {m}×{n}×{k}", {"op": "brgemm", "m": m, "n": n, "k": k}, {"count": count})


def int8(label: str, m: int, n: int, k: int, src: str = "u8", **fields: Any) -> Case:
    operand = {"dtype": src, "scale": "tensor"} | ({"zero_point": "tensor"} if src == "u8" else {})
    weights = {"dtype": "s8", "const": True, "scale": "channel"}
    return linear(f"{src}·s8 {label}", m, n, k, src=operand, weights=weights, **fields)


def bf16(label: str, m: int, n: int, k: int, **fields: Any) -> Case:
    return linear(f"bf16 {label}", m, n, k, src="bf16", weights={"dtype": "bf16", "const": True}, dst="bf16", **fields)


def compressed(label: str, m: int, n: int, k: int, dtype: str, group: int, quantize: bool = True) -> Case:
    weights = {
        "dtype": dtype,
        "const": True,
        "transposed": True,
        "scale": "group",
        "group": group,
        "scale_dtype": "f16",
    }
    if dtype != "nf4":
        weights["zero_point"] = "group"
    label = f"{dtype}/{group}{'' if quantize else ' in f32'} {label}"
    return any_rows(matmul(label, m, n, k, src={"quantize": group} if quantize else {}, weights=weights))


def conv(label: str, n: int, c: int, size: int, out: int, layout: str = "nhwc", kernel: int = 3, **fields: Any) -> Case:
    config = {"op": "conv2d", "shape": [n, c, size, size], "out_channels": out, "kernel": kernel, "layout": layout}
    config |= {"padding": kernel // 2, "bias": "f32", "post_ops": RELU, **fields}
    return Case(f"{label} {n}×{c}×{size}² → {out}, {layout}".strip(), config, {})


def int8_conv(label: str, c: int, size: int, out: int, kernel: int, stride: int = 1, groups: int = 1) -> Case:
    """A quantised network's layer has u8 with a zero point on both sides, and a scale for each output channel."""
    activations = {"dtype": "u8", "scale": "tensor", "zero_point": "tensor"}
    operands: dict[str, Any] = {"src": activations, "weights": {"dtype": "s8", "scale": "channel"}, "dst": activations}
    if groups > 1:
        label += " depthwise"
    label += f" {kernel}×{kernel}/{stride}" if stride > 1 else f" {kernel}×{kernel}"
    return conv(label, 1, c, size, out, kernel=kernel, stride=stride, groups=groups, **operands)


def resnet50() -> Iterator[tuple[int, ...]]:
    """Yield each convolution's input channels and side, output channels, window and stride."""
    yield 3, 224, 64, 7, 2
    channels, size = 64, 56
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        yield from (
            (channels, size, width, 1, 1),
            (width, size, width, 3, stride),
            (channels, size, 4 * width, 1, stride),
        )
        channels, size = 4 * width, size // stride
        yield from ((width, size, channels, 1, 1), (channels, size, width, 1, 1), (width, size, width, 3, 1))


def mobilenet_v2() -> Iterator[tuple[int, ...]]:
    """Yield the same as `resnet50`, followed by the groups if the convolution is depthwise."""
    yield from ((3, 224, 32, 3, 2), (32, 112, 32, 3, 1, 32), (32, 112, 16, 1, 1))
    channels, size = 16, 112
    for out, first_stride, blocks in ((24, 2, 2), (32, 2, 3), (64, 2, 4), (96, 1, 3), (160, 2, 3), (320, 1, 1)):
        for stride in [first_stride, 1][:blocks]:  # later blocks repeat the second
            wide = 6 * channels
            yield from ((channels, size, wide, 1, 1), (wide, size, wide, 3, stride, wide))
            channels, size = out, size // stride
            yield wide, size, out, 1, 1
    yield 320, 7, 1280, 1, 1


def shuffle(n: int, c: int, size: int, groups: int, layout: str, dtype: str = "f32") -> Case:
    config = {"op": "shuffle", "shape": [n, c, size, size], "groups": groups, "layout": layout, "dtype": dtype}
    return Case(f"{n}×{c}×{size}², {groups} groups, {layout}, {dtype}", config, {})


def rnn(cell: str, steps: int, batch: int, width: int, hidden: int) -> Case:
    config = {"op": "rnn", "cell": cell, "steps": steps, "batch": batch, "input": width, "hidden": hidden}
    return Case(f"{cell} {steps}×{batch}×{width} → {hidden}", config, {})


def postgemm(batch: int, hidden: int) -> Case:
    return Case(f"rnn_postgemm {batch}×{hidden}", {"op": "rnn_postgemm", "batch": batch, "hidden": hidden}, {})


SUITES = {
    "f32": Suite(
        "f32 matmul",
        [
            linear("BERT", 128, 768, 768),
            linear("BERT, GELU", 128, 3072, 768, post_ops=GELU),
            linear("ViT-B", 197, 768, 3072),
            any_rows(linear("MiniLM, GELU", 23, 1536, 384, post_ops=GELU)),
            any_rows(linear("GPT-2", 1, 2304, 768)),
            linear("DLRM, ReLU", 2048, 512, 13, post_ops=RELU),
            matmul("attention, 12 of", 197, 197, 64, batch=12, weights={"transposed": True}),
            matmul("plain", 1024, 1024, 1024),
        ],
    ),
    "small": Suite(
        "small matmul, brgemm",
        [
            *(matmul("", size, size, size) for size in (13, 23, 32, 64)),
            matmul("", 56, 9, 56),
            brgemm(16, 32, 32, 32),
            brgemm(9, 28, 64, 64),
        ],
        threads=(1,),
    ),
    "lowp": Suite(
        "int8 and bf16",
        [
            int8("BERT", 128, 768, 768),
            int8("ViT-B, GELU", 197, 3072, 768, post_ops=GELU),
            int8("MiniLM", 16, 1536, 384, "s8"),
            int8("→ u8 ResNet-50, ReLU", 784, 128, 512, dst={"dtype": "u8", "scale": "tensor"}, post_ops=RELU),
            bf16("BERT", 128, 768, 768),
            bf16("ViT-B, GELU", 197, 3072, 768, post_ops=GELU),
            bf16("GPT-2", 4, 2304, 768),
        ],
    ),
    "compressed": Suite(
        "compressed weights",
        [
            compressed("Llama 7B", 1, 4096, 4096, "u4", 128),
            compressed("Llama 3B", 1, 3072, 3072, "u4", 32),
            compressed("SmolLM2", 1, 1536, 576, "u4", 32),
            compressed("Llama 1B", 4, 2048, 8192, "u4", 128),
            compressed("Llama 1B", 128, 2048, 2048, "u4", 128),
            compressed("Llama 1B", 1, 2048, 2048, "u8", 128),
            compressed("Llama 3B", 1, 3072, 3072, "u4", 128, quantize=False),
            compressed("Llama 3B", 1, 3072, 3072, "nf4", 64, quantize=False),
        ],
    ),
    "winograd": Suite(
        "3×3 convolution",
        [
            conv("ResNet", 1, 64, 56, 64),
            conv("ResNet", 1, 128, 28, 128),
            conv("ResNet", 1, 256, 14, 256),
            conv("ResNet", 1, 512, 7, 512),
            conv("ResNet", 8, 128, 28, 128, "nChw16c"),
            conv("VGG", 1, 256, 56, 256),
            conv("VGG", 1, 64, 112, 128, "nchw"),
        ],
    ),
    "direct": Suite(
        "other convolutions",
        [
            conv("ResNet 7×7/2", 1, 3, 224, 64, kernel=7, stride=2),
            conv("ResNet 3×3/2", 1, 64, 56, 128, stride=2),
            conv("ResNet 1×1", 1, 128, 28, 512, kernel=1),
            conv("ResNet 1×1", 1, 1024, 14, 256, kernel=1),
            conv("MobileNetV2 3×3/2", 1, 3, 224, 32, stride=2),
            conv("MobileNetV2 depthwise 3×3", 1, 192, 28, 192, groups=192),
            conv("ResNeXt 3×3, 32 groups", 1, 512, 14, 512, groups=32),
            conv("depthwise 3×3, multiplier 2", 1, 32, 56, 64, groups=32),
        ],
    ),
    "resnet8": Suite("int8 ResNet-50 layers", [int8_conv("", *layer) for layer in dict.fromkeys(resnet50())]),
    "mobilenet8": Suite("int8 MobileNetV2 layers", [int8_conv("", *layer) for layer in dict.fromkeys(mobilenet_v2())]),
    "shuffle": Suite(
        "channel shuffle",
        [
            shuffle(1, 116, 28, 2, "nChw16c"),
            shuffle(16, 464, 7, 2, "nChw16c"),
            shuffle(1, 480, 14, 3, "nChw16c", "bf16"),
            shuffle(1, 232, 14, 2, "nChw8c"),
            shuffle(1, 116, 28, 2, "nhwc"),
            shuffle(1, 544, 14, 4, "nhwc"),
            shuffle(1, 116, 28, 2, "nchw"),
        ],
    ),
    "rnn": Suite(
        "RNN layers",
        [
            rnn("lstm", 1, 1, 128, 128),
            rnn("lstm", 100, 1, 64, 64),
            rnn("lstm", 35, 20, 200, 200),
            rnn("gru", 1, 1, 114, 96),
            rnn("gru", 100, 1, 256, 256),
            rnn("vanilla", 50, 4, 128, 128),
            postgemm(64, 512),
        ],
    ),
}
