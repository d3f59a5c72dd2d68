"""Benign perturbations, under which a picture's verdict should not change."""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image

from detector.media.edits import recompress, rescale, sharpen, to_greyscale
from train.data.degradations import degrade


class Condition(NamedTuple):
    transform: Callable[[Image.Image, Generator], Image.Image]
    caption: str  # For visitors. It follows the caption of the data.


def simulate_phone(photo: Image.Image, rng: Generator) -> Image.Image:
    """Apply a domain transform filter, which training does not use, an unsharp mask and JPEG quality 90."""
    denoised = cv2.edgePreservingFilter(np.asarray(photo), None, cv2.RECURS_FILTER, 8, 0.15)
    return recompress(sharpen(Image.fromarray(denoised), 2, 1.2), 90)


def tilt_photo(photo: Image.Image, rng: Generator) -> Image.Image:
    return photo.rotate(float(rng.choice([45, -45])), Image.Resampling.BICUBIC, expand=True)


CONDITIONS = {
    "reshared": Condition(lambda photo, _: recompress(rescale(photo, 0.5), 50), "made small and compressed"),
    "greyscale": Condition(lambda photo, _: to_greyscale(photo), "in black and white"),
    "phone": Condition(simulate_phone, "smoothed and sharpened as by a phone"),
    "tilted": Condition(tilt_photo, "tilted"),
    "degraded": Condition(degrade, "badly degraded"),
}
