"""Image files as tensors."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from weldnn.core.arrays import Array
from weldnn.core.errors import ArgumentError

# What to subtract from values of 0 to 255, and what to divide by then.
PIXEL_SCALINGS = {
    "imagenet": (255 * np.array([0.485, 0.456, 0.406]), 255 * np.array([0.229, 0.224, 0.225])),
    "unit": (np.zeros(3), np.full(3, 255)),
    "signed": (np.full(3, 127.5), np.full(3, 127.5)),
    "raw": (np.zeros(3), np.ones(3)),
}


def open_image(path: Path) -> Image.Image:
    """The picture as a viewer shows it: upright, in 8-bit RGB, and on white where transparent."""
    with path.open("rb") as file:
        try:
            opened = Image.open(file)
            image = ImageOps.exif_transpose(opened)
        except UnidentifiedImageError as error:
            raise ArgumentError(f"{path} is not an image in a known format") from error
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise ArgumentError(f"{path} cannot be read as an image: {error}") from error
    if image.mode[0] in "IF":  # grey of more than 8 bits, which Pillow's conversion would clip
        grey = np.asarray(image, np.float64)
        image = Image.fromarray((255 / _white(opened, grey, path) * grey).round().astype(np.uint8))
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def _white(image: Image.Image, grey: Array, path: Path) -> int:
    """The value that stands for white: the smallest usual one that no pixel exceeds."""
    levels = {"F": (1, 2**8 - 1, 2**16 - 1), "I": (2**8 - 1, 2**16 - 1, 2**31 - 1)}
    is_16_bit = image.mode not in levels or (image.format, image.mode) == ("PPM", "I")
    for level in (2**16 - 1,) if is_16_bit else levels[image.mode]:
        if grey.min() >= 0 and grey.max() <= level:
            return level
    raise ArgumentError(
        f"{path} has values from {grey.min():g} to {grey.max():g}, which are no shades of grey: "
        "give them as an .npy file"
    )


def to_tensor(image: Image.Image, size: tuple[int, int], channels: int, pixels: str) -> Array:
    """A channels-first batch of one: the image's middle, resized to cover (width, height)."""
    fitted = ImageOps.fit(image if channels == 3 else image.convert("L"), size)
    offset, scale = (v if channels == 3 else v.mean() for v in PIXEL_SCALINGS[pixels])
    values = (np.atleast_3d(np.asarray(fitted)) - offset) / scale
    return np.ascontiguousarray(np.moveaxis(values, -1, 0)[None], np.float32)
