"""Detects faces with MTCNN on a downscaled copy of the photo."""

import math
from dataclasses import replace

import numpy as np
import torch
from PIL import Image

from detector.faces.geometry import Box, Face, Tilt, get_box_center, get_box_size, make_square, rotate_box, rotate_point
from detector.faces.mtcnn import Mtcnn
from detector.faces.recovery import FILTERS
from detector.media.photo import downscale

FACE_DETECTOR_VERSION = 2  # Increment when the detections change: it is part of the face cache's key.
MIN_CONFIDENCE = 0.9
HIGH_CONFIDENCE = 0.99
OVERRIDE_CONFIDENCE = 0.998  # What a rotated detection needs to replace a low-confidence upright one.
WORKING_FACE_SIZE = 32  # The minimum face size on the downscaled copy.
MIN_FACE_DIVISOR = 43  # The minimum face size is 1/43 of the geometric mean side: 80 px at 12 megapixels.
SMALL_FACE_RATIO = 1 / 6  # Of the photo's shorter side. Smaller detections are verified.
CLOSE_UP_FACE_SIZE = 64  # The face size in a close-up, on which a detection is refined or verified.
MIN_ROLL_DEGREES = 18  # Less roll is common in portraits and is left uncorrected, as in training.
DIAGONAL_DEGREES = (45, -45)
RECOVERY_SIDE = 320  # Bounds the filters' running time.
RECOVERY_FACE_RATIO = 0.25  # Of the shorter side. The filters cause small false positives on textures.


class FaceDetector:
    def __init__(self, device: torch.device | str = "cpu") -> None:
        self._mtcnn = Mtcnn().to(device).to(memory_format=torch.channels_last)  # Pooling is much faster in this layout.

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)  # Training calls this under autocast, which MTCNN does not support.
    def detect_faces(self, photo: Image.Image, recover: bool = True) -> list[Face]:
        """Return the faces in `photo`, largest first. `recover` enables the slower passes for hard faces."""
        min_size = max(
            min(max(20, min(photo.size) / 6), WORKING_FACE_SIZE), math.sqrt(math.prod(photo.size)) / MIN_FACE_DIVISOR
        )
        image = downscale(photo, WORKING_FACE_SIZE / min_size)
        scale, min_size = photo.width / image.width, min(min_size, WORKING_FACE_SIZE)
        faces = [
            self._align_face(photo, face) for face in self._detect_any_orientation(np.asarray(image), min_size, scale)
        ]
        faces = [face for face in faces if self._verify_detection(photo, face)]
        if not faces:
            faces = [self._align_face(photo, face) for face in self._detect_diagonal(image, min_size, scale)]
        if not faces and recover:
            faces = self._detect_with_filters(photo)
        return sorted(faces, key=lambda face: -face.size)

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def detect_face_at(self, photo: Image.Image, box: Box) -> Face:
        """Return the face in a known `box`, with its estimated rotation."""
        known_face = Face(box, 1.0)
        detected = self._detect_any_orientation(_extract_close_up(photo, known_face), CLOSE_UP_FACE_SIZE * 0.6, 1)
        if not (central := _find_central_face(detected)):
            return known_face
        tilt = central.tilt and Tilt(central.tilt.degrees, box)
        return self._align_face(photo, replace(known_face, turns=central.turns, tilt=tilt))

    def _detect_any_orientation(self, pixels: np.ndarray, min_size: float, scale: float) -> list[Face]:
        upright = self._run_mtcnn(pixels, min_size, scale)
        for turns in (1, 3, 2):
            if _get_max_confidence(upright) >= HIGH_CONFIDENCE:
                break
            rotated = self._run_mtcnn(pixels, min_size, scale, turns)
            if _get_max_confidence(rotated) >= (OVERRIDE_CONFIDENCE if upright else HIGH_CONFIDENCE):
                return rotated
        return upright

    def _detect_diagonal(self, image: Image.Image, min_size: float, scale: float) -> list[Face]:
        """Detect at ±45°: MTCNN misses many faces halfway between two quarter turns."""
        for degrees in DIAGONAL_DEGREES:
            rotated, faces = image.rotate(degrees, Image.Resampling.BILINEAR, expand=True), []
            for face in self._run_mtcnn(np.asarray(rotated), min_size * 2, 1):
                x, y = np.subtract(get_box_center(face.box), np.divide(rotated.size, 2))
                x, y = (np.add(rotate_point(x, y, -degrees), np.divide(image.size, 2)) * scale).tolist()
                box = make_square(x, y, face.size * scale)
                faces.append(Face(box, face.confidence, tilt=Tilt(degrees + face.roll_degrees, box)))
            if accepted := [face for face in faces if face.confidence >= HIGH_CONFIDENCE]:
                return accepted
        return []

    def _align_face(self, photo: Image.Image, face: Face) -> Face:
        """Refine the box and roll on a derotated close-up: MTCNN's estimates are inaccurate on tilted faces."""
        for _ in range(2):
            if not face.tilt or abs(face.roll_degrees) < MIN_ROLL_DEGREES:
                break
            if not (
                detected := _find_central_face(
                    self._run_mtcnn(_extract_close_up(photo, face), CLOSE_UP_FACE_SIZE * 0.6, 1)
                )
            ):
                return replace(face, tilt=None)
            scale = get_box_size(face.tilt.box) / CLOSE_UP_FACE_SIZE
            x, y = (np.subtract(get_box_center(detected.box), CLOSE_UP_FACE_SIZE) * scale).tolist()
            x, y = np.add(
                get_box_center(face.tilt.box), rotate_point(x, y, -face.roll_degrees - 90 * face.turns)
            ).tolist()
            tilt = Tilt(face.roll_degrees + detected.roll_degrees, make_square(x, y, detected.size * scale))
            face = replace(face, confidence=max(face.confidence, detected.confidence), tilt=tilt)
        return face if abs(face.roll_degrees) >= MIN_ROLL_DEGREES else replace(face, tilt=None)

    def _verify_detection(self, photo: Image.Image, face: Face) -> bool:
        """Require a small, low-confidence face to be detected again in a mirrored close-up."""
        if face.confidence >= HIGH_CONFIDENCE or face.size >= min(photo.size) * SMALL_FACE_RATIO:
            return True
        return bool(self._run_mtcnn(_extract_close_up(photo, face)[:, ::-1], CLOSE_UP_FACE_SIZE / 2, 1))

    def _detect_with_filters(self, photo: Image.Image) -> list[Face]:
        image = downscale(photo, RECOVERY_SIDE / max(photo.size))
        scale, min_size = photo.width / image.width, max(20, min(image.size) * RECOVERY_FACE_RATIO)
        # MTCNN misses a face that fills the image, unless the image is padded.
        border = min(image.size) // 4
        previous_boxes: list[Box] = []
        for apply_filter in FILTERS:
            pixels = np.pad(apply_filter(np.asarray(image)), ((border, border), (border, border), (0, 0)), mode="edge")
            faces = self._run_mtcnn(pixels, min_size, scale, border=border)
            # A single filter causes false positives, so a low-confidence detection needs two.
            if accepted := [
                face for face in faces if face.confidence >= HIGH_CONFIDENCE or any(map(face.is_near, previous_boxes))
            ]:
                return [replace(face, tilt=None) for face in accepted]
            previous_boxes += [face.box for face in faces]
        return []

    def _run_mtcnn(
        self, pixels: np.ndarray, min_size: float, scale: float, turns: int = 0, border: int = 0
    ) -> list[Face]:
        pixels = np.rot90(pixels, turns)
        if min(pixels.shape[:2]) < min_size:
            return []
        boxes, landmarks = self._mtcnn(pixels, min_size)
        faces = []
        for (x0, y0, x1, y1, confidence), points in zip(boxes.tolist(), landmarks, strict=True):
            if confidence >= MIN_CONFIDENCE:
                box = rotate_box((x0, y0, x1, y1), (pixels.shape[1], pixels.shape[0]), -turns)
                x0, y0, x1, y1 = ((edge - border) * scale for edge in box)
                tilt = Tilt(_estimate_roll(points), (x0, y0, x1, y1))
                faces.append(Face(tilt.box, confidence, turns, border > 0, tilt))
        return faces


def _get_max_confidence(faces: list[Face]) -> float:
    return max((face.confidence for face in faces), default=0.0)


def _estimate_roll(points: np.ndarray) -> float:
    """Use the axis from the eyes to the mouth. Unlike the line between the eyes, it is valid in profile."""
    x, y = points[3:].mean(0) - points[:2].mean(0)
    return math.degrees(math.atan2(-x, y))


def _extract_close_up(photo: Image.Image, face: Face) -> np.ndarray:
    """Return the derotated face, centered in a square of twice its size."""
    x, y = get_box_center(box := face.tilt.box if face.tilt else face.box)
    outer_image = photo.crop(make_square(x, y, 3 * get_box_size(box))).resize(
        (3 * CLOSE_UP_FACE_SIZE,) * 2, reducing_gap=2.0
    )
    pixels = np.asarray(outer_image.rotate(90 * face.turns + face.roll_degrees, Image.Resampling.BILINEAR))
    return pixels[
        CLOSE_UP_FACE_SIZE // 2 : -CLOSE_UP_FACE_SIZE // 2, CLOSE_UP_FACE_SIZE // 2 : -CLOSE_UP_FACE_SIZE // 2
    ]


def _find_central_face(faces: list[Face]) -> Face | None:
    """Return the detection at the center of a close-up, ignoring neighbors."""
    return next(
        (
            face
            for face in faces
            if math.dist(get_box_center(face.box), (CLOSE_UP_FACE_SIZE,) * 2) < CLOSE_UP_FACE_SIZE / 3
        ),
        None,
    )
