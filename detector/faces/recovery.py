"""The ensemble paper's preprocessing filters, except GFPGAN, for faces that the detector misses in noise."""

from collections.abc import Callable

import cv2
import numpy as np
from PIL import Image, ImageOps

Filter = Callable[[np.ndarray], np.ndarray]

_SHARPEN_KERNEL = np.array([[0, -1, 0], [-1, 5, -1], [0, -1, 0]], dtype=np.float32)


def apply_clahe(pixels: np.ndarray, clip_limit: float) -> np.ndarray:
    lab = cv2.cvtColor(pixels, cv2.COLOR_RGB2LAB)
    lab[..., 0] = cv2.createCLAHE(clip_limit, (8, 8)).apply(lab[..., 0])
    return cv2.cvtColor(lab, cv2.COLOR_LAB2RGB)


def _denoise(pixels: np.ndarray) -> np.ndarray:
    return cv2.fastNlMeansDenoisingColored(pixels, None, 15, 15, 7, 21)


def _stretch_contrast(pixels: np.ndarray) -> np.ndarray:
    return np.asarray(ImageOps.autocontrast(Image.fromarray(pixels)))


FILTERS: tuple[Filter, ...] = (
    # Two cheap filters precede the paper's: the identity and contrast stretching.
    lambda pixels: pixels,
    _stretch_contrast,
    lambda pixels: cv2.bilateralFilter(pixels, 9, 75, 75),
    lambda pixels: cv2.medianBlur(pixels, 9),
    lambda pixels: apply_clahe(cv2.filter2D(pixels, -1, _SHARPEN_KERNEL), 3.0),
    _denoise,
    lambda pixels: cv2.medianBlur(pixels, 5),
    lambda pixels: apply_clahe(_denoise(pixels), 2.5),
)
