"""Simulates benign photo processing. Applied to both classes, it keeps smoothing and sharpening from predicting "fake".

Each function takes uint8 RGB pixels, the face's box and a random generator, and returns new pixels.
"""

import cv2
import numpy as np
from numpy.random import Generator

from detector.faces.geometry import Box, get_box_center, get_box_size

LEVELS = np.linspace(0, 1, 256)[:, None]


def blur_pixels(pixels: np.ndarray, sigma: float) -> np.ndarray:
    if sigma < 3:
        return cv2.GaussianBlur(pixels, (0, 0), sigma)
    return cv2.stackBlur(pixels, (2 * min(round(2.2 * sigma), (min(pixels.shape[:2]) - 1) // 2) + 1,) * 2)


def blend_pixels(foreground: np.ndarray, background: np.ndarray, mask: np.ndarray) -> np.ndarray:
    weights = mask.astype(np.float32) / 255
    return cv2.blendLinear(foreground, background, weights, 1 - weights)


def draw_ellipse(
    image: np.ndarray, face: Box, offset: tuple[float, float], radii: tuple[float, float], color: object
) -> np.ndarray:
    """`offset`, from the face's centre, and `radii` are in face sizes."""
    size = get_box_size(face)
    center = np.add(get_box_center(face), np.multiply(offset, size))
    return cv2.ellipse(image, (center.tolist(), np.multiply(radii, 2 * size).tolist(), 0), color, -1, cv2.LINE_AA)


def apply_curves(pixels: np.ndarray, curves: np.ndarray) -> np.ndarray:
    return cv2.LUT(pixels, np.broadcast_to(curves * 255, (256, 3)).clip(0, 255).round().astype(np.uint8)[None])


def apply_unsharp_mask(pixels: np.ndarray, sigma: float, amount: float) -> np.ndarray:
    return cv2.addWeighted(pixels, 1 + amount, blur_pixels(pixels, sigma), -amount, 0)


def grade_colors(pixels: np.ndarray, face: Box, rng: Generator) -> np.ndarray:
    saturation = rng.uniform(0.6, 1.4)
    pixels = cv2.transform(pixels, saturation * np.eye(3) + (1 - saturation) * np.array([0.299, 0.587, 0.114]))
    curves = LEVELS ** np.exp(rng.normal(0, 0.2) + rng.normal(0, 0.06, 3))
    curves += rng.uniform(-0.4, 0.7) * (curves**2 * (3 - 2 * curves) - curves)
    fade = rng.uniform(0, 0.12) * (rng.random() < 0.4)
    return apply_curves(pixels, curves * (1 - fade) + fade)


def add_sensor_noise(pixels: np.ndarray, face: Box, rng: Generator) -> np.ndarray:
    noise = rng.standard_normal(pixels.shape[:2], np.float32) * np.float32(rng.uniform(1.5, 8))
    return cv2.add(pixels, cv2.merge([noise] * 3), dtype=cv2.CV_8U)


def denoise(pixels: np.ndarray, face: Box, rng: Generator) -> np.ndarray:
    """Bilateral, median or coring filters."""
    method = rng.random()
    if method < 0.5:
        for _ in range(rng.integers(1, 3)):
            pixels = cv2.bilateralFilter(pixels, 5, rng.uniform(10, 45), 3)
        return pixels
    if method < 0.65:
        return cv2.medianBlur(pixels, 3)
    smooth, threshold = blur_pixels(pixels, rng.uniform(0.8, 2.2)), rng.uniform(2, 9)
    detail = cv2.subtract(pixels, smooth, dtype=cv2.CV_16S)
    return cv2.add(smooth, detail - detail.clip(-round(threshold), round(threshold)), dtype=cv2.CV_8U)


def sharpen(pixels: np.ndarray, face: Box, rng: Generator) -> np.ndarray:
    return apply_unsharp_mask(pixels, rng.uniform(0.6, 2.6), rng.uniform(0.3, 1.6))


def simulate_phone(pixels: np.ndarray, face: Box, rng: Generator) -> np.ndarray:
    """Optional low light, then denoising, optional local contrast enhancement, and sharpening."""
    if rng.random() < 0.35:
        pixels = add_sensor_noise(
            apply_curves(pixels, LEVELS ** rng.uniform(1, 1.6) * rng.uniform(0.5, 0.95)), face, rng
        )
    pixels = denoise(pixels, face, rng)
    if rng.random() < 0.4:
        pixels = apply_unsharp_mask(pixels, len(pixels) * rng.uniform(0.02, 0.06), rng.uniform(0.2, 0.6))
    return sharpen(pixels, face, rng) if rng.random() < 0.85 else pixels


def smooth_skin(pixels: np.ndarray, face: Box, rng: Generator) -> np.ndarray:
    """A beauty filter. It selects skin by colour, so it also covers the neck and hands, unlike a swap."""
    mask = cv2.inRange(cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb), (30, 133, 77), (255, 180, 130))
    return blend_pixels(denoise(pixels, face, rng), pixels, blur_pixels(mask, 4))


def enlarge(pixels: np.ndarray, face: Box, rng: Generator) -> np.ndarray:
    """Digital zoom: upsample a lower-resolution copy."""
    factor = max(rng.uniform(0.3, 0.7), min(1, 40 / get_box_size(face)))
    small = cv2.resize(pixels, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)
    return cv2.resize(small, pixels.shape[1::-1], interpolation=cv2.INTER_CUBIC)


def occlude_face(pixels: np.ndarray, face: Box, rng: Generator) -> np.ndarray:
    """Draw sunglasses or a mask."""
    occluded = pixels.copy()
    if rng.random() < 0.55:
        color, radii = rng.uniform(5, 60, 3).tolist(), (rng.uniform(0.14, 0.18), rng.uniform(0.09, 0.13))
        for offset, size in (((-0.18, -0.1), radii), ((0.18, -0.1), radii), ((0, -0.14), (0.38, 0.015))):
            draw_ellipse(occluded, face, offset, size, color)
    else:
        color = (rng.choice([30, 170, 225]) + rng.uniform(-25, 25, 3)).tolist()
        draw_ellipse(occluded, face, (0, 0.27), (rng.uniform(0.3, 0.38), rng.uniform(0.22, 0.27)), color)
    return cv2.addWeighted(occluded, 0.85, pixels, 0.15, 0)
