"""Run ResNet-18 on kernelgen's kernels, and compare logits and times with PyTorch's and ONNX Runtime's."""

import os
import statistics
import sys
import time
import timeit
from collections import Counter

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read at import

import hub
import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from PIL import Image, ImageOps
from resnet import EPSILON, ResNet, network
from torch.nn import functional

from kernelgen_client import Client, set_num_threads

MODEL = "timm/resnet18.a1_in1k"
TOLERANCE = 1e-3


class PyTorch:
    """Eager, with the operators that timm's modules call."""

    def __init__(self, tensors: dict[str, np.ndarray]) -> None:
        self.tensors = {name: torch.tensor(tensor) for name, tensor in tensors.items()}

    @torch.inference_mode()
    def __call__(self, images: np.ndarray) -> np.ndarray:
        return network(self, self.tensors, torch.from_numpy(images)).numpy()

    def conv(self, x, name, norm, stride, *, relu=True, residual=None):
        weights = self.tensors[f"{name}.weight"]
        x = functional.conv2d(x, weights, stride=stride, padding=weights.shape[-1] // 2)
        fields = (self.tensors[f"{norm}.{field}"] for field in ("running_mean", "running_var", "weight", "bias"))
        x = functional.batch_norm(x, *fields, eps=EPSILON)
        if residual is not None:
            x += residual
        return x.relu_() if relu else x

    def pool(self, x):
        return functional.max_pool2d(x, 3, 2, 1)

    def classify(self, x):
        return functional.linear(x.mean((2, 3)), self.tensors["fc.weight"], self.tensors["fc.bias"])


class OnnxRuntime:
    """The same graph, with all of its optimisations."""

    def __init__(self, tensors: dict[str, np.ndarray], shape: tuple[int, ...], threads: int) -> None:
        self.tensors, self.nodes = tensors, []
        logits = helper.make_tensor_value_info(network(self, tensors, "images"), TensorProto.FLOAT, None)
        images = helper.make_tensor_value_info("images", TensorProto.FLOAT, shape)
        used = {name for node in self.nodes for name in node.input}
        constants = [numpy_helper.from_array(tensor, name) for name, tensor in tensors.items() if name in used]
        graph = helper.make_graph(self.nodes, "resnet", [images], [logits], constants)
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def __call__(self, images: np.ndarray) -> np.ndarray:
        return self.session.run(None, {"images": images})[0]

    def node(self, op, *inputs, **attributes):
        self.nodes.append(helper.make_node(op, inputs, [f"value{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def conv(self, x, name, norm, stride, *, relu=True, residual=None):
        padding = self.tensors[f"{name}.weight"].shape[-1] // 2
        x = self.node("Conv", x, f"{name}.weight", strides=[stride] * 2, pads=[padding] * 4)
        fields = (f"{norm}.{field}" for field in ("weight", "bias", "running_mean", "running_var"))
        x = self.node("BatchNormalization", x, *fields, epsilon=EPSILON)
        if residual is not None:
            x = self.node("Add", x, residual)
        return self.node("Relu", x) if relu else x

    def pool(self, x):
        return self.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    def classify(self, x):
        means = self.node("Flatten", self.node("GlobalAveragePool", x))
        return self.node("Gemm", means, "fc.weight", "fc.bias", transB=1)


def read_images(paths: list[str], settings: dict, size: list[int] | None) -> np.ndarray:
    """Each picture's central part, scaled and normalised; or one image of noise."""
    channels, height, width = settings["input_size"][0], *(size or settings["input_size"][1:])
    if not paths:
        return np.random.default_rng(0).standard_normal((1, channels, height, width), np.float32)
    margin = (1 - settings["crop_pct"]) / 2
    pictures = [ImageOps.fit(Image.open(path).convert("RGB"), (width, height), bleed=margin) for path in paths]
    normalised = (np.stack(pictures) / 255 - settings["mean"]) / settings["std"]
    return np.ascontiguousarray(normalised.transpose(0, 3, 1, 2), np.float32)


def milliseconds(models: dict, images: np.ndarray) -> dict[str, float]:
    """In turns, since a machine's pace drifts. The pause lets the last model's threads stop spinning."""
    times = {name: [] for name in models}
    for _ in range(5):
        for name, model in models.items():
            time.sleep(0.1)
            times[name] += timeit.repeat(lambda model=model: model(images), number=1, repeat=5)[1:]
    return {name: 1e3 * statistics.median(seconds) for name, seconds in times.items()}


def main() -> int:
    parser = hub.options(__doc__, MODEL)
    parser.add_argument("pictures", nargs="*", help="image files, run as one batch; by default one image of noise")
    parser.add_argument("--size", nargs=2, type=int, metavar=("H", "W"), help="by default the model's own")
    options = parser.parse_args()
    if options.size and min(options.size) < 1:
        parser.error("--size takes a height and a width of at least 1")
    set_num_threads(options.threads)
    torch.set_num_threads(options.threads)
    settings, tensors = hub.read(hub.folder(options.model))
    if settings.get("architecture") not in ("resnet18", "resnet34"):
        parser.error(f"{options.model} is not timm's resnet18 or resnet34")
    try:
        images = read_images(options.pictures, settings["pretrained_cfg"], options.size)
    except OSError as error:
        parser.error(str(error))

    start = time.perf_counter()
    with Client(options.url) as client:
        ours = ResNet(client, tensors, (1, *settings["pretrained_cfg"]["input_size"]))
    kernels = ours.kernels.values()
    count, target = len({kernel.key for kernel in kernels}), ours.kernels["fc"].target
    print(f"{count} kernels for {target}, ready in {time.perf_counter() - start:.2f} s")
    algorithms = Counter(kernel.manifest["schedule"].get("algorithm", "matmul") for kernel in kernels)
    print("Layers:", ", ".join(f"{layers} {algorithm}" for algorithm, layers in algorithms.items()))

    models = {"kernelgen": ours, "PyTorch": PyTorch(tensors)}
    models["ONNX Runtime"] = OnnxRuntime(tensors, images.shape, options.threads)
    logits = {name: model(images) for name, model in models.items()}
    for name, row in zip(options.pictures or ["noise"], logits["kernelgen"], strict=True):
        print(f"  {name}: ImageNet classes {', '.join(map(str, np.argsort(-row)[:5]))}")

    print(f"A batch of {len(images)}, {options.threads} threads:")
    differences = {name: abs(result - logits["PyTorch"]).max() for name, result in logits.items()}
    for name, taken in milliseconds(models, images).items():
        print(f"  {name:12} {taken:6.1f} ms   largest difference from PyTorch's logits {differences[name]:.1e}")
    return int(not differences["kernelgen"] <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
