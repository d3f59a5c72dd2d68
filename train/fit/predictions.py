"""Members' raw logits on labelled samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from detector.bundle.calibration import Task
from detector.bundle.loading import Bundle
from detector.core.results import ForgeryType
from detector.decision.scoring import Stackers, score_face
from detector.faces.geometry import Face
from detector.faces.quality import Quality, measure
from train.data.features import CachedPredictor, FeatureCache
from train.data.parallel import map_distributed
from train.data.samples import Sample

FACE_TASKS: tuple[Task, ...] = ("full", "fast", "clip")
UNRESTRICTED_QUALITY = Quality(size=1e9, sharpness=1e9, noise=0, confidence=1, blockiness=1)


@dataclass(frozen=True)
class Predictions:
    samples: Sequence[Sample]
    logits: dict[str, np.ndarray]
    qualities: Sequence[Quality]

    @property
    def labels(self) -> np.ndarray:
        return np.array([sample.label for sample in self.samples])

    def select_type(self, forgery_type: ForgeryType) -> "Predictions":
        """Return the real samples and the fakes of `forgery_type`, or all samples if there are no such fakes."""
        rows = [row for row, sample in enumerate(self.samples) if sample.is_target_type(forgery_type)]
        if not self.labels[rows].any():
            return self
        logits = {name: values[rows] for name, values in self.logits.items()}
        return Predictions([self.samples[row] for row in rows], logits, [self.qualities[row] for row in rows])

    def compute_weighted_logits(self, stackers: Stackers) -> np.ndarray:
        rows = (dict(zip(self.logits, row, strict=True)) for row in zip(*self.logits.values(), strict=True))
        return np.array([score_face(*face, stackers).weighted_logit for face in zip(rows, self.qualities, strict=True)])


def predict_samples(
    bundle: Bundle, cache: FeatureCache, samples: Sequence[Sample], tasks: Sequence[Task] = FACE_TASKS
) -> Predictions:
    predictor = CachedPredictor(bundle, cache)
    members = [*dict.fromkeys(name for task in tasks for name in bundle.manifest.get_member_names(task))]

    def predict_sample(sample: Sample) -> tuple[dict[str, float], Quality]:
        crop = cache.crops.load_sample(sample)
        quality = UNRESTRICTED_QUALITY if sample.is_whole_picture else measure(crop, Face(crop.face, 1.0))
        return predictor.predict([crop], members)[0].logits, quality

    rows = map_distributed(predict_sample, samples, "Scoring")
    logits = {name: np.array([row[name] for row, _ in rows]) for name in members}
    return Predictions(samples, logits, [quality for _, quality in rows])
