"""Crops faces from photos. Training and serving share this code."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image
from pydantic import Field

from detector.core.spec import Spec
from detector.faces.geometry import (
    Box,
    Face,
    fit_square,
    fit_square_within,
    get_box_center,
    get_box_size,
    make_square,
    rotate_box,
    rotate_point,
)

MIN_NEIGHBOR_RATIO = 1 / 3  # A face smaller than this fraction of another does not limit the other's crop.
CONTEXT_SCALE = 1.45  # The scale at which noise and blockiness are measured.


class CropConfig(Spec):
    """A scale is the side of a square around a face, in multiples of the longer side of its box."""

    scale: float = Field(3.0, gt=0, alias="span")
    core: float = Field(1.2, gt=0)  # The scale of the face itself.
    detail: int = Field(224, ge=0)  # Maximum pixels across `core`; larger faces are downscaled. 0: no limit.
    level: bool = True  # Correct the roll of tilted faces.


class InputConfig(Spec):
    """The region of a `FaceCrop` that a member takes as input."""

    scale: float = Field(1.0, gt=0, alias="span")
    size: int = Field(224, gt=0)  # In pixels.
    margin: int | None = Field(None, ge=0)  # If set, the input is the face box padded by this many pixels.
    share: float = Field(1.0, gt=0, le=1)  # The fraction of the square's side that a center crop keeps.


@dataclass(frozen=True)
class FaceCrop:
    """An upright square around one face, from which every member's input is extracted."""

    image: Image.Image
    face: Box  # In `image`.
    region: Box  # The bounds of `image` in the photo, after rotating the photo by `tilt` about the face.
    turns: int = 0
    tilt: float = 0.0

    def get_window(self, config: InputConfig) -> Box:
        if config.margin is not None:
            x0, y0, x1, y1 = np.add(self.face, np.repeat([-config.margin, config.margin], 2)).clip(0, self.image.width)
            return (x0, y0, x1, y1)
        square = fit_square(self.face, config.scale, self.image.size)
        return (
            square if config.share == 1 else make_square(*get_box_center(square), get_box_size(square) * config.share)
        )

    def extract_input(self, config: InputConfig) -> Image.Image:
        return self.image.resize((config.size,) * 2, Image.Resampling.BICUBIC, box=self.get_window(config))

    def crop_context(self) -> Image.Image:
        """Return the face at `CONTEXT_SCALE`, without resampling."""
        return self.image.crop(fit_square(self.face, CONTEXT_SCALE, self.image.size))

    def get_window_in_photo(self, config: InputConfig) -> Box:
        """Return the axis-aligned bounding box, in photo coordinates, of the possibly rotated input window."""
        window, face = (rotate_box(box, self.image.size, -self.turns) for box in (self.get_window(config), self.face))
        x, y = np.subtract(get_box_center(window), get_box_center(face))
        x, y = np.add(get_box_center(face), rotate_point(x, y, -self.tilt))
        scale, angle = get_box_size(self.region) / self.image.width, math.radians(self.tilt)
        sides = np.subtract(window[2:], window[:2])
        half_width, half_height = (sides * abs(math.cos(angle)) + sides[::-1] * abs(math.sin(angle))) * scale / 2
        x, y = self.region[0] + x * scale, self.region[1] + y * scale
        return (x - half_width, y - half_height, x + half_width, y + half_height)


def crop_face(photo: Image.Image, face: Face, crop_config: CropConfig, others: Sequence[Face] = ()) -> FaceCrop:
    """Crop `face`, excluding the `others` so that they do not affect its score."""
    box, tilt = (face.tilt.box, face.tilt.degrees) if face.tilt and crop_config.level else (face.box, 0.0)
    x0, y0, x1, _ = fit_square_within(box, crop_config.scale, _get_crop_bounds(face, others, photo.size))
    # Integer bounds, so that a small face is cropped without resampling.
    left, top, side = int(x0), int(y0), max(1, int(x1 - x0 + 1e-6))
    region = (left, top, left + side, top + side)
    size = round(side * min(1.0, (crop_config.detail or math.inf) / min(get_box_size(box) * crop_config.core, side)))
    if tilt:
        image = _crop_rotated(photo, region, size, get_box_center(box), tilt)
    else:
        image = photo.resize((size, size), Image.Resampling.BICUBIC, box=region)
    image = image.rotate(90 * face.turns)
    if photo.crop(region).getcolors(256):
        image = blur_chroma(image)
    x0, y0, x1, y1 = ((edge - start) * size / side for edge, start in zip(box, (left, top) * 2, strict=True))
    return FaceCrop(image, rotate_box((x0, y0, x1, y1), image.size, face.turns), region, face.turns, tilt)


def _get_crop_bounds(face: Face, others: Sequence[Face], size: tuple[int, int]) -> Box:
    """Return the photo's bounds, clipped halfway to each neighbor but never inside the box of `face`."""
    bounds, box = [0.0, 0.0, *size], face.box
    for other in (other for other in others if other != face and other.size >= MIN_NEIGHBOR_RATIO * face.size):
        # The gap to the neighbor on each side: left, top, right, bottom.
        gaps = [*np.subtract(box[:2], other.box[2:]), *np.subtract(other.box[:2], box[2:])]
        side = int(np.argmax(gaps))
        margin = max(gaps[side], 0) / 2
        bounds[side] = max(bounds[side], box[side] - margin) if side < 2 else min(bounds[side], box[side] + margin)
    return (bounds[0], bounds[1], bounds[2], bounds[3])


def _crop_rotated(
    photo: Image.Image, region: Box, size: int, pivot: tuple[float, float], degrees: float
) -> Image.Image:
    """Return `region` of `photo` rotated by `degrees` about `pivot`, with reflection padding."""
    scale, outer_box = size / get_box_size(region), fit_square(region, 2, photo.size)
    outer_image = photo.resize((round(get_box_size(outer_box) * scale),) * 2, Image.Resampling.BICUBIC, box=outer_box)
    matrix = cv2.getRotationMatrix2D((np.subtract(pivot, outer_box[:2]) * scale - 0.5).tolist(), degrees, 1)
    matrix[:, 2] -= np.subtract(region[:2], outer_box[:2]) * scale
    pixels = cv2.warpAffine(np.asarray(outer_image), matrix, (size, size), None, cv2.INTER_LANCZOS4, cv2.BORDER_REFLECT)
    return Image.fromarray(pixels)


def blur_chroma(image: Image.Image) -> Image.Image:
    """Blur chroma only. Palette quantization, as in GIF, leaves chroma artifacts that score as fake."""
    pixels = cv2.cvtColor(np.asarray(image), cv2.COLOR_RGB2YCrCb)
    pixels[..., 1:] = cv2.GaussianBlur(pixels[..., 1:], (0, 0), 2)
    return Image.fromarray(cv2.cvtColor(pixels, cv2.COLOR_YCrCb2RGB))
