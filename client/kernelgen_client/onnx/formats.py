"""Says what a file is, when it is not the ONNX model that it was taken for."""

import re

HEAD = 256  # the bytes at the start of a file that tell its format
_EXPORT = "export the model to ONNX"
# A pattern for the start of the file, the format, and what to do about it.
_FORMATS = (
    (rb"version https://git-lfs", "a Git LFS pointer", "run `git lfs pull`"),
    (rb"GGUF", "a GGUF file", "use an ONNX export of the same model"),
    (rb"lmgg|fmgg|tjgg", "a GGML file", "use an ONNX export of the same model"),
    (rb'.{4}\0{4}\{\s*["}]', "a safetensors file", f"it holds weights but no graph, so {_EXPORT}"),
    (rb"PK\x03\x04.{26,}data\.pkl", "a PyTorch checkpoint or TorchScript file", _EXPORT),
    (rb"PK\x03\x04", "a ZIP archive", f"unpack it or, if PyTorch, Keras or NumPy saved it, {_EXPORT}"),
    (rb"\x80[\x02-\x05]", "a Python pickle", _EXPORT),
    (rb"\x89HDF\r\n", "an HDF5 file", _EXPORT),
    (rb"\x93NUMPY", "a NumPy array", "pass the model's file"),
    (rb".{4}ORTM", "in ONNX Runtime's own format (.ort)", "use the .onnx file that it was made from"),
    (rb".{4}TFL3", "a TensorFlow Lite model", "convert it to ONNX"),
    (rb".{4}ET\d\d", "an ExecuTorch program", _EXPORT),
    (rb"\x1f\x8b\x08|BZh\d|\xfd7zXZ\0|\x28\xb5\x2f\xfd", "a compressed file", "unpack it"),
    (rb"(?i)\s*<(!doctype html|html)", "a web page", "the download failed or is damaged"),
    (rb"\s*<(\?xml|net )", "XML", "if it is OpenVINO's model, use the ONNX file that it was made from"),
    (rb'\s*\{\s*"', "JSON", "pass a graph config as a dict, and save an ONNX model in binary form"),
    (rb"\s*(<\s*)?ir_version\s*:", "ONNX's text form", "load it with `onnx.load`, and pass the result"),
)


def other_format(name: str, head: bytes, *, takes_json: bool = False) -> str | None:
    """An error message, if the file that begins with `head` has a well-known format."""
    for pattern, kind, advice in _FORMATS:
        if re.match(pattern, head, re.DOTALL) and not (takes_json and kind == "JSON"):
            return f"{name} is {kind}, and not an ONNX model file; {advice}"
    return None
