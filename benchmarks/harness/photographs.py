"""Real inputs, on which a trained network's activations have the zeros that they have in use."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from weldnn.cli.images import to_tensor

# scikit-image ships these, and credits each in its documentation.
_RACED = "astronaut", "chelsea", "coffee"


def photograph(name: str) -> Image.Image:
    from skimage import data

    return Image.fromarray(getattr(data, name)()).convert("RGB")


def photograph_batch(batch: int, size: Sequence[int]) -> NDArray[np.float32]:
    """Photographs of this height and width, scaled as for ImageNet. They repeat after three."""
    images = [to_tensor(photograph(name), (size[1], size[0]), 3, "imagenet") for name in _RACED]
    return np.concatenate(images)[np.arange(batch) % len(images)]
