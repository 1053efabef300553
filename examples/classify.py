"""Name what is in pictures, with ResNet-50. The first run exports it from PyTorch; later ones need only the file."""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import cached_assets_path, hf_hub_download
from PIL import Image, ImageOps

from kernelgen_client.onnx import InferenceSession

MODEL = "microsoft/resnet-50"
SIDE = 224
MARGIN = 0.0625  # the share that is cropped from each edge
MEAN = (0.485, 0.456, 0.406)
DEVIATION = (0.229, 0.224, 0.225)


def exported() -> Path:
    path = cached_assets_path("kernelgen", MODEL) / "model.onnx"
    if not path.exists():
        import torch
        from transformers import AutoModelForImageClassification

        model = AutoModelForImageClassification.from_pretrained(MODEL)
        images = torch.zeros(2, 3, SIDE, SIDE)
        program = torch.onnx.export(model, (images,), dynamic_shapes=({0: "batch"},), verbose=False)
        unfinished = path.with_name("unfinished.onnx")
        program.save(unfinished)
        unfinished.rename(path)
    return path


def pixels(pictures: list[Image.Image]) -> np.ndarray:
    """Crop the centre of each picture, resize and normalise it, and stack them as NCHW."""
    squares = np.stack([ImageOps.fit(picture.convert("RGB"), (SIDE, SIDE), bleed=MARGIN) for picture in pictures])
    return ((squares / 255 - MEAN) / DEVIATION).transpose(0, 3, 1, 2).astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", nargs="+", help="image files, which run as one batch")
    paths = parser.parse_args().pictures
    try:
        images = pixels([Image.open(path) for path in paths])
    except OSError as error:
        parser.error(str(error))
    labels = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())["id2label"]
    (logits,) = InferenceSession(exported()).run(None, {"pixel_values": images})
    for path, row in zip(paths, logits, strict=True):
        odds = np.exp(row - row.max())
        print(f"{path}:", "; ".join(f"{odds[x] / odds.sum():.0%} {labels[str(x)]}" for x in np.argsort(-row)[:3]))


if __name__ == "__main__":
    main()
