"""Label-independent augmentation of framing, background, processing, size and compression."""

from collections.abc import Callable
from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image

from detector.faces.cropping import FaceCrop
from detector.faces.geometry import Box, fit_square, get_box_center, get_box_size, make_square
from train.data import processing
from train.data.degradations import degrade
from train.data.hashing import compute_key
from train.data.processing import blend_pixels, blur_pixels, draw_ellipse
from train.data.samples import Sample

Transform = Callable[[np.ndarray, Box, Generator], np.ndarray | tuple[np.ndarray, Box]]

DOWNSCALED_FACE_SIZES = (42, 140)  # In pixels.


def augment_sample(crop: FaceCrop, sample: Sample) -> FaceCrop:
    """Apply `sample.augmentation`. It is seeded by group, so a fake and its original get the same transforms."""
    if not (augmentation := sample.augmentation):
        return crop
    rng = np.random.default_rng([int(compute_key(sample.example.group), 16), augmentation.seed])
    transforms = TRANSFORMS if augmentation.restyle else TRANSFORMS[:1]
    if sample.is_whole_picture:  # Transforms scale with the face, so the middle third stands in for one.
        transforms = tuple(step for step in transforms if step[1] not in FACE_TRANSFORMS)
        crop = replace(crop, face=make_square(*get_box_center(crop.face), crop.image.width / 3))
    crop = augment_crop(crop, rng, transforms)
    if rng.random() < augmentation.degrade_probability:
        crop = replace(crop, image=degrade(crop.image, rng, other=crop.image.rotate(180)))
    return replace(crop, face=(0, 0, *crop.image.size)) if sample.is_whole_picture else crop


def augment_crop(crop: FaceCrop, rng: Generator, transforms: tuple[tuple[float, Transform], ...]) -> FaceCrop:
    pixels, face = np.asarray(crop.image), crop.face
    # Each transform has its own seed, so that one whose draws depend on the image size does not shift the others.
    for (probability, transform), draw, seed in zip(
        transforms, rng.random(len(transforms)), rng.integers(2**32, size=len(transforms)), strict=True
    ):
        if draw < probability:
            output = transform(pixels, face, np.random.default_rng(seed))
            pixels, face = output if isinstance(output, tuple) else (output, face)
    return replace(crop, image=Image.fromarray(pixels), face=face)


def _flip(pixels: np.ndarray, face: Box, rng: Generator) -> tuple[np.ndarray, Box]:
    return cv2.flip(pixels, 1), (pixels.shape[1] - face[2], face[1], pixels.shape[1] - face[0], face[3])


def _jitter_box(pixels: np.ndarray, face: Box, rng: Generator) -> tuple[np.ndarray, Box]:
    size = get_box_size(face)
    x, y = (get_box_center(face) + rng.normal(0, 0.025, 2) * size).tolist()
    return pixels, make_square(x, y, size * rng.uniform(0.92, 1.1))


def _rotate(pixels: np.ndarray, face: Box, rng: Generator) -> np.ndarray:
    matrix = cv2.getRotationMatrix2D(get_box_center(face), float(rng.normal(0, 9)), 1)
    return cv2.warpAffine(pixels, matrix, pixels.shape[1::-1], None, cv2.INTER_CUBIC, cv2.BORDER_REFLECT)


def _crop_tightly(pixels: np.ndarray, face: Box, rng: Generator) -> tuple[np.ndarray, Box]:
    """Some sources have only tight crops, which must not identify them."""
    x0, y0, x1, _ = fit_square(face, rng.uniform(0.9, 2.4), (pixels.shape[1], pixels.shape[0]))
    left, top, side = int(x0), int(y0), max(1, int(x1 - x0))
    return pixels[top : top + side, left : left + side].copy(), (
        face[0] - left,
        face[1] - top,
        face[2] - left,
        face[3] - top,
    )


def replace_background(pixels: np.ndarray, face: Box, rng: Generator) -> np.ndarray:
    """Blur or replace what is outside an approximate head and shoulders."""
    size, radius, mask = get_box_size(face), rng.uniform(0.55, 0.7), np.zeros(pixels.shape[:2], np.uint8)
    draw_ellipse(mask, face, (0, 0), (radius, radius + 0.22), 255)
    draw_ellipse(mask, face, (0, 2.3), (1.3, 1.7), 255)
    if rng.random() < 0.55:
        background = blur_pixels(pixels, size * rng.uniform(0.03, 0.15))
    else:
        cells = int(rng.integers(1, 5))
        colors = rng.uniform(40, 280) + rng.normal(0, 30, 3) + rng.normal(0, 25, (cells, cells, 1))
        background = cv2.resize(colors.clip(0, 255).astype(np.uint8), mask.shape[::-1])
    return blend_pixels(pixels, background, blur_pixels(mask, size * rng.uniform(0.005, 0.05)))


def _add_letterbox(pixels: np.ndarray, face: Box, rng: Generator) -> np.ndarray:
    top, bottom = min(face[1], len(pixels) * rng.uniform(0, 0.2)), max(face[3], len(pixels) * rng.uniform(0.75, 1))
    pixels = pixels.copy()
    pixels[: max(0, int(top))] = pixels[int(bottom) :] = rng.choice([0, 255])
    return pixels


def _remove_color(pixels: np.ndarray, face: Box, rng: Generator) -> np.ndarray:
    return cv2.cvtColor(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def _downscale(pixels: np.ndarray, face: Box, rng: Generator) -> tuple[np.ndarray, Box]:
    side = max(8, round(len(pixels) * min(1, np.exp(rng.uniform(*np.log(DOWNSCALED_FACE_SIZES))) / get_box_size(face))))
    x0, y0, x1, y1 = (edge * side / len(pixels) for edge in face)
    return cv2.resize(pixels, (side, side), interpolation=cv2.INTER_AREA), (x0, y0, x1, y1)


def _compress_jpeg(pixels: np.ndarray, face: Box, rng: Generator) -> np.ndarray:
    options = (cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(35, 96)))
    return cv2.imdecode(cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), options)[1], cv2.IMREAD_COLOR_RGB)


FACE_TRANSFORMS = (replace_background, processing.occlude_face)
TRANSFORMS: tuple[tuple[float, Transform], ...] = (  # With their probabilities.
    (0.5, _flip),
    (1.0, _jitter_box),
    (0.22, _crop_tightly),
    (0.06, processing.occlude_face),
    (0.1, _rotate),
    (0.1, replace_background),
    (0.05, _add_letterbox),
    (0.3, processing.grade_colors),
    (0.1, processing.smooth_skin),
    (0.1, processing.enlarge),
    (0.35, _downscale),
    (0.4, processing.simulate_phone),
    (0.08, processing.sharpen),
    (0.1, processing.add_sensor_noise),
    (0.2, _remove_color),
    (0.6, _compress_jpeg),
)
