"""Find the lines of text in a picture with PP-OCRv4's detector, and draw a box around each."""

import argparse
from collections.abc import Iterator

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageOps

from kernelgen_client.onnx import InferenceSession

MODEL = "SWHL/RapidOCR", "PP-OCRv4/ch_PP-OCRv4_det_infer.onnx"
LONGEST_SIDE = 1600
STEP = 32  # the detector takes any height and width that are multiples of this
PIXEL_THRESHOLD = 0.3
BOX_THRESHOLD = 0.5
GROWTH = 1.6


def text_map(session: InferenceSession, picture: Image.Image) -> np.ndarray:
    """For each pixel of a scaled copy, the chance that it is in the core of a line."""
    scale = min(1, LONGEST_SIDE / max(picture.size))
    scaled = picture.resize([STEP * max(1, round(side * scale / STEP)) for side in picture.size])
    blue_first = np.asarray(scaled, np.float32).transpose(2, 0, 1)[None, ::-1]
    return session.run(None, {"x": blue_first / 127.5 - 1})[0][0, 0]


def regions(mask: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the rows and columns of each connected component, topmost first."""
    pixels = list(map(tuple, np.argwhere(mask).tolist()))
    left = set(pixels)
    for first in pixels:
        if first not in left:
            continue
        left.remove(first)
        region = [first]
        for y, x in region:  # a breadth-first search: the list grows as it is read
            near = left & {(y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1)}
            left.difference_update(near)
            region.extend(near)
        yield np.transpose(region)


def boxes(chances: np.ndarray, size: tuple[int, int]) -> list[list[int]]:
    """Return [left, top, right, bottom] for each line: its core, grown in proportion to area / perimeter."""
    width_and_height = np.array(size)
    scale = width_and_height / chances.shape[::-1]
    found = []
    for rows, columns in regions(chances > PIXEL_THRESHOLD):
        height, width = np.ptp(rows) + 1, np.ptp(columns) + 1
        if min(height, width) >= 3 and chances[rows, columns].mean() > BOX_THRESHOLD:
            margin = GROWTH * height * width / (2 * (height + width))
            top_left = np.array([columns.min(), rows.min()]) - margin
            bottom_right = np.array([columns.max(), rows.max()]) + 1 + margin
            corners = (np.stack([top_left, bottom_right]) * scale).clip(0, width_and_height)
            found.append(corners.round().astype(int).ravel().tolist())
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture")
    parser.add_argument("-o", "--output", default="boxes.png")
    parser.add_argument("--model", help="a PP-OCR detector's ONNX file; by default it is downloaded")
    options = parser.parse_args()
    try:
        picture = ImageOps.exif_transpose(Image.open(options.picture)).convert("RGB")
    except OSError as error:
        parser.error(str(error))
    try:
        model = options.model or hf_hub_download(*MODEL)
    except OSError:
        parser.error(f"{'/'.join(MODEL)} cannot be downloaded from the Hugging Face hub; name a file with --model")
    for box in boxes(text_map(InferenceSession(model), picture), picture.size):
        print(*box)
        ImageDraw.Draw(picture).rectangle(box, outline="red", width=2)
    picture.save(options.output)


if __name__ == "__main__":
    main()
