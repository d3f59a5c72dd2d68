"""Benign transforms that smooth skin much as a swap does. They are slow, so each copy is made once and cached."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image

from detector.faces.cropping import FaceCrop, blur_chroma
from detector.faces.recovery import apply_clahe
from detector.media.edits import recode_as_avif, recode_as_h264, recode_as_webp, recompress
from train.data.hashing import compute_key
from train.data.processing import LEVELS, apply_curves, apply_unsharp_mask
from train.data.samples import Copy


def _reduce_palette(image: Image.Image, color_count: int) -> Image.Image:
    """As in a GIF, after the chroma blur that `crop_face` gives such a picture."""
    return blur_chroma(image.quantize(color_count).convert("RGB"))


CODECS = (  # With the range of each one's setting.
    (recode_as_webp, 50, 90),
    (recode_as_avif, 45, 80),
    (recode_as_avif, 60, 85),
    (recode_as_h264, 24, 40),
    (_reduce_palette, 128, 257),
)


def _recode(image: Image.Image, rng: Generator) -> Image.Image:
    codec, min_setting, max_setting = CODECS[rng.integers(len(CODECS))]
    return codec(image, int(rng.integers(min_setting, max_setting)))


def _filter_bilateral(pixels: np.ndarray, rng: Generator) -> np.ndarray:
    diameter, color_sigma = int(rng.choice([5, 7, 9])), rng.uniform(12, 40)
    for _ in range(rng.integers(1, 4)):
        pixels = cv2.bilateralFilter(pixels, diameter, color_sigma, diameter)
    return pixels


def _filter_non_local(pixels: np.ndarray, rng: Generator) -> np.ndarray:
    """Half of the results also get the adaptive contrast of a phone's HDR mode."""
    strength = rng.uniform(3, 11)
    pixels = cv2.fastNlMeansDenoisingColored(pixels, None, strength, strength, int(rng.choice([5, 7])), 11)
    return apply_clahe(pixels, rng.uniform(1, 2.5)) if rng.random() < 0.5 else pixels


def _simulate_night_mode(
    denoise: Callable[[np.ndarray, Generator], np.ndarray], image: Image.Image, rng: Generator
) -> Image.Image:
    """Like `simulate_phone`, but strong enough to remove all skin texture, and with halos at edges."""
    pixels = np.asarray(image)
    if rng.random() < 0.4:
        pixels = apply_curves(pixels, LEVELS ** rng.uniform(1, 1.6) * rng.uniform(0.5, 0.95))
    pixels = denoise(pixels, rng)
    if rng.random() < 0.3:
        pixels = apply_unsharp_mask(pixels, len(pixels) * rng.uniform(0.02, 0.06), rng.uniform(0.2, 0.6))
    pixels = apply_unsharp_mask(pixels, rng.uniform(1, 3), rng.uniform(0.7, 1.9))
    return recompress(Image.fromarray(pixels), int(rng.integers(80, 98)))


TRANSFORMS: dict[Copy, Callable[[Image.Image, Generator], Image.Image]] = {
    "recoded": _recode,
    "processed": partial(_simulate_night_mode, _filter_bilateral),
    "denoised": partial(_simulate_night_mode, _filter_non_local),
}


def create_copy(crop: FaceCrop, copy: Copy, group: str) -> FaceCrop:
    """It is seeded by `group`, so a fake and its original get the same settings."""
    return replace(crop, image=TRANSFORMS[copy](crop.image, np.random.default_rng(int(compute_key(group, copy), 16))))
