"""Render saliency maps as RGBA tiles and composite them over a photo or a face crop."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from detector.core.results import FaceResult
from detector.explain.analysis import Analysis
from detector.faces.cropping import FaceCrop
from detector.faces.geometry import Box
from detector.inference.saliency import SaliencyMap

TILE_SIZE = 64
MAX_OPACITY = 0.75
MIN_VISIBLE_SCORE = 0.2
BOX_COLORS = {"likely_real": "#15803d", "uncertain": "#b45309", "likely_fake": "#b91c1c"}


@dataclass(frozen=True)
class Tile:
    """An RGBA heat map and its bounding box in the underlying image."""

    image: Image.Image
    box: Box


def normalize_saliency(saliency: SaliencyMap, face: FaceResult, member: str) -> np.ndarray:
    """Scale the map to [0, score of `member`]. Return zeros if the verdict of `face` is `likely_real`."""
    grid = np.nan_to_num(saliency.grid)
    evidence = (grid - np.median(grid)).clip(min=0)  # A uniform offset localizes nothing.
    if face["verdict"] == "likely_real" or not evidence.any():
        return np.zeros_like(evidence)
    return evidence / evidence.max() * face["scores"][member]


def has_visible_map(face: FaceResult, member: str) -> bool:
    """Return whether the normalized map of `member` peaks at `MIN_VISIBLE_SCORE` or above."""
    return face["verdict"] != "likely_real" and face["scores"][member] >= MIN_VISIBLE_SCORE


def create_crop_tile(crop: FaceCrop, saliency: SaliencyMap, face: FaceResult, member: str) -> Tile:
    """Apply a transparent-red-yellow colormap. The box is in the coordinates of `crop.image`."""
    values = normalize_saliency(saliency, face, member)
    values = cv2.resize(values, (TILE_SIZE, TILE_SIZE), interpolation=cv2.INTER_CUBIC).clip(0, 1)
    alpha = np.minimum(values * 1.5, 1) * MAX_OPACITY
    pixels = np.dstack([np.ones_like(values), (2 * values - 1) * 0.9, np.zeros_like(values), alpha])
    return Tile(Image.fromarray((pixels.clip(0, 1) * 255).astype(np.uint8)), crop.get_window(saliency.view))


def create_photo_tile(crop: FaceCrop, saliency: SaliencyMap, face: FaceResult, member: str) -> Tile:
    """Return the crop's tile with its alignment rotation undone. The box is in photo coordinates."""
    image = create_crop_tile(crop, saliency, face, member).image
    rotated = image.rotate(-90 * crop.turns - crop.tilt, Image.Resampling.BILINEAR, expand=True)
    return Tile(rotated, crop.get_window_in_photo(saliency.view))


def get_preview_analysis(analysis: Analysis) -> Analysis:
    """Return the analysis of a clip's first key frame, or `analysis` itself for a photo."""
    return analysis.top_frames[0].still if analysis.moments else analysis


def annotated(analysis: Analysis, member: str | None = None, blind: bool = False) -> Image.Image:
    """Return the preview, or a clip's first key frame, with each face's map, box and verdict.

    `member` defaults to each face's top contributor. With `blind`, boxes and labels are omitted and maps are drawn at
    full intensity, so that the image reveals no score.
    """
    analysis = get_preview_analysis(analysis)
    assert analysis.photo and analysis.result["size"]
    image, faces = analysis.photo.copy(), analysis.result["faces"]
    scale = image.width / analysis.result["size"][0]
    for face, crop, maps, top_contributor in zip(
        faces, analysis.crops, analysis.maps, analysis.top_contributors, strict=True
    ):
        if (name := member or top_contributor) not in maps:
            continue
        if blind:
            face = face | {"verdict": "uncertain", "scores": {name: 1}}
        tile = create_photo_tile(crop, maps[name], face, name)
        left, top, right, bottom = (round(edge * scale) for edge in tile.box)
        layer = tile.image.resize((max(1, right - left), max(1, bottom - top)))
        image.paste(layer, (left, top), layer)
    if not blind:
        _draw_boxes(image, scale, faces)
    return image


def _draw_boxes(image: Image.Image, scale: float, faces: Sequence[FaceResult]) -> None:
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(max(11, max(image.size) // 50))
    for number, face in enumerate(faces, 1):
        box, color = [edge * scale for edge in face["box"]], BOX_COLORS[face["verdict"]]
        label = f" {number}: {face['verdict'].replace('_', ' ')} {face['score']:.2f} "
        draw.rectangle(box, outline=color, width=max(2, image.width // 400))
        draw.rectangle(draw.textbbox((box[0], box[1]), label, font), color)
        draw.text((box[0], box[1]), label, "white", font)
