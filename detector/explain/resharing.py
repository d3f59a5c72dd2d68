"""The re-sharing test: rescores a face after compression, resizing, blur and noise."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from detector.core.results import Verdict
from detector.decision.aggregation import Thresholds, classify_image
from detector.decision.scoring import is_drawing, score_face
from detector.explain.analysis import Analysis
from detector.faces.geometry import Face
from detector.faces.quality import measure
from detector.inference.predictor import Predictor
from detector.inference.progress import Progress, ignore_progress
from detector.inference.saliency import SaliencyMap
from detector.media.edits import add_noise, blur, recompress, reduce_resolution

TRANSFORMS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "JPEG quality 70": lambda image: recompress(image, 70),
    "JPEG quality 30": lambda image: recompress(image, 30),
    "Half size": lambda image: reduce_resolution(image, 1 / 2),
    "Quarter size": lambda image: reduce_resolution(image, 1 / 4),
    "Slight blur": lambda image: blur(image, 1),
    "Strong blur": lambda image: blur(image, 2.5),
    "Slight noise": lambda image: add_noise(image, 5, np.random.default_rng(0)),
    "Strong noise": lambda image: add_noise(image, 15, np.random.default_rng(0)),
}


@dataclass(frozen=True)
class Reshared:
    change: str
    score: float
    verdict: Verdict
    drift: float  # One minus the correlation of the top contributor's map with its original, clipped to [0, 1].


def reshare(
    predictor: Predictor, analysis: Analysis, face_index: int, progress: Progress = ignore_progress
) -> list[Reshared]:
    """Classify each transformed face by the verdict's rule, with other faces and a shared scene unchanged."""
    manifest, crop, contributor = predictor.manifest, analysis.crops[face_index], analysis.top_contributors[face_index]
    decision, subjects, rows = manifest.calibrated.modes["full"], list(analysis.face_scores), []
    crops = [replace(crop, image=transform(crop.image)) for transform in TRANSFORMS.values()]
    observation, shared = analysis.observations[face_index], manifest.scoring_models.keys() - analysis.maps[face_index]
    predictions = predictor.predict(crops, [name for name in observation.logits if name not in shared], True, progress)
    original = observation.quality
    for name, changed, prediction in zip(TRANSFORMS, crops, predictions, strict=True):
        quality = measure(changed, Face(changed.face, original.confidence))
        quality = replace(quality, size=original.size, drawn=is_drawing(prediction.logits, manifest))
        subjects[face_index] = score_face(observation.logits | prediction.logits, quality, decision.stackers)
        image = classify_image(
            subjects, Thresholds.from_decision(decision), analysis.result["provenance"], 0, analysis.picture
        )
        drift = _compute_drift(analysis.maps[face_index][contributor], prediction.maps[contributor])
        rows.append(Reshared(name, image.faces[face_index]["score"], image.faces[face_index]["verdict"], drift))
    return rows


def _compute_drift(before: SaliencyMap, after: SaliencyMap) -> float:
    return float(np.clip(1 - np.nan_to_num(np.corrcoef(before.grid.ravel(), after.grid.ravel())[0, 1]), 0, 1))
