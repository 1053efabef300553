"""Every part of the benchmark. Each is a function that takes a client and yields the rows of one table."""

from typing import NamedTuple

from benchmarks.suites import SUITES


class Part(NamedTuple):
    module: str
    function: str = "measure"
    arguments: tuple[str, ...] = ()
    threads: int | None = 1  # for kernelgen and every other library; None leaves them their defaults
    packages: tuple[str, ...] = ()  # whose versions are recorded, beside kernelgen's


PARTS = {
    **{
        f"{name}-{threads}": Part("compare", arguments=(name,), threads=threads)
        for name, suite in SUITES.items()
        for threads in suite.threads
    },
    "floats": Part("floats"),
    "image-sizes": Part("convolution", "runtime_sizes"),
    "weight-bits": Part("convolution", "weight_bits"),
    "bandwidth": Part("bandwidth"),
    "copy": Part("shuffle"),
    **{f"frontier-{n}": Part("frontier", threads=n, packages=("onnxruntime", "openvino")) for n in (1, 2)},
    **{
        name: Part("tasks", name, threads=None, packages=("onnxruntime",))
        for name in ("errors", "neighbours", "reranker", "perplexity")
    },
    **{f"models-{n}": Part("models", threads=n, packages=("onnxruntime", "openvino")) for n in (1, 2)},
    **{f"quantised-{n}": Part("models", "measure", ("int8",), n, ("onnxruntime", "openvino")) for n in (1, 2)},
    "survey-1": Part("models", "measure", ("survey",), 1, ("onnxruntime", "openvino")),
    **{f"batches-{n}": Part("batches", threads=n, packages=("onnxruntime", "openvino")) for n in (1, 2)},
    "packages": Part("packages", threads=None, packages=("onnxruntime",)),
    **{f"classical-{n}": Part("classical", threads=n, packages=("onnxruntime",)) for n in (1, 2)},
    "forest": Part("classical", "loading", packages=("onnxruntime",)),
    "batches-memory": Part("batches", "memory", threads=None),
    **{f"decoder-{n}": Part("decoders", threads=n, packages=("onnxruntime_genai", "llama_cpp")) for n in (1, 2)},
    **{f"generation-{x}": Part("generation", "measure", (x,), 2, ("llama_cpp",)) for x in ("360M", "1.7B")},
    **{f"perplexities-{x}": Part("generation", "quality", (x,), 2, ("llama_cpp",)) for x in ("360M", "1.7B")},
    **{
        f"whisper-{x}": Part("transcription", "measure", (x,), 2, ("faster_whisper", "ctranslate2"))
        for x in ("tiny", "base")
    },
    "sampling": Part("generation", "sampling"),
    "resources": Part("decoders", "resources"),
    "caches": Part("decoders", "caches"),
    "quality": Part("compression", threads=None, packages=("onnxruntime",)),
    "loading": Part("loading", threads=None, packages=("onnxruntime",)),
    "optimize-models": Part("optimize", threads=2, packages=("torch", "transformers", "onnxruntime")),
    **{f"optimize-{x}": Part("optimize", "generate", (x,), 2, ("torch", "transformers")) for x in ("f32", "s8")},
    "shipping-workers": Part("shipping", "workers", packages=("onnxruntime",)),
    "shipping-targets": Part("shipping", "targets", threads=None),
    "footprint": Part("footprint"),
    "gpu": Part("gpu", threads=None, packages=("torch",)),
    "tuning": Part("tuning"),
    "tuned-transformers": Part("tuning", "models", ("minilm", "dinov2", "whisper_encoder")),
    "tuned-convnets": Part("tuning", "models", ("resnet50", "mobilenet", "ocr_detector")),
    "tuned-speech": Part("tuning", "models", ("silero", "piper")),
    "tuned-decoder": Part("tuning", "models", ("smollm",)),
    "tuned-int8": Part("tuning", "models", ("minilm_int8", "resnet50_int8", "mobilenet_int8")),
    "calls": Part("calls", "calls"),
    "pool": Part("calls", "fork_and_join"),
    "startup": Part("startup", threads=None),
    "service-hits": Part("service", "hits", threads=None),
    "service-soak": Part("service", "soak", threads=None),
    "service-memory": Part("service", "memory", threads=None),
}


def select(name: str) -> list[str]:
    """`f32` stands for `f32-1` and `f32-2`."""
    return [part for part in PARTS if name in (part, part.partition("-")[0])]
