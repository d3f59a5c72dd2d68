"""Scores one subject: a face in a photo, or a track in a clip. Calibration fits its thresholds on these values."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from detector.bundle.calibration import ClipRule, Decision, Stacker
from detector.bundle.manifest import Manifest
from detector.core.results import ForgeryType
from detector.decision.vote import compute_vote
from detector.faces.measurement import MeasuredFaceCrop
from detector.faces.quality import Quality

WINDOW_SIZE = 3  # Consecutive detections.

Stackers = Mapping[ForgeryType, Stacker]


@dataclass(frozen=True)
class Observation:
    box: list[int]
    logits: dict[str, float]  # By member.
    quality: Quality


@dataclass(frozen=True)
class FaceScore:
    logits: dict[ForgeryType, float]  # These give the score.
    weighted_logits: dict[ForgeryType, float]  # Multiplied by the quality weights. These give the verdict.
    size: float
    area: float  # In square pixels, summed over a track.
    flaws: list[str]
    is_scorable: bool  # Whether any quality weight is above 0.
    is_drawn: bool = False
    has_outlier_frame: bool = False  # Whether one frame of a track is above the single-frame threshold.

    @property
    def logit(self) -> float:
        return max(self.logits.values())

    @property
    def forgery_type(self) -> ForgeryType:
        return max(self.weighted_logits, key=self.weighted_logits.__getitem__)

    @property
    def weighted_logit(self) -> float:
        return self.weighted_logits[self.forgery_type]


def logit_to_probability(logit: float) -> float:
    return round(float(expit(logit)), 4)


def is_drawing(logits: Mapping[str, float], manifest: Manifest) -> bool:
    filters = (name for name in logits if manifest.members[name].target_type == "drawing")
    return any(manifest.calibrated.members[name].compute_logit(logits) > 0 for name in filters)


def create_observation(face: MeasuredFaceCrop, logits: dict[str, float], manifest: Manifest) -> Observation:
    return Observation(face.box, logits, replace(face.quality, drawn=is_drawing(logits, manifest)))


def score_face(member_logits: Mapping[str, float], quality: Quality, stackers: Stackers) -> FaceScore:
    logits = {name: stacker.combination.compute_logit(member_logits) for name, stacker in stackers.items()}
    weights = {name: quality.quality_weight(stacker.limits) for name, stacker in stackers.items()}
    flaws = dict.fromkeys(flaw for stacker in stackers.values() for flaw in quality.flaws(stacker.limits))
    weighted_logits = {name: weights[name] * logit for name, logit in logits.items()}
    return FaceScore(
        logits, weighted_logits, quality.size, quality.size**2, [*flaws], any(weights.values()), quality.drawn
    )


def aggregate_frames(values: Sequence[float], rule: ClipRule) -> float:
    """Return the maximum of the mean of `values` and each window's mean minus `rule.margin`.

    Frames of one clip are not independent, so they are averaged, never summed.
    """
    if not values:
        return rule.logit_offset
    mean = float(np.mean(values))
    if mean > rule.logit_offset:  # The margin applies to a track as short as a window, and fades out at twice that.
        mean = max(rule.logit_offset, mean - rule.margin * min(1, max(0, 2 - len(values) / WINDOW_SIZE)))
    windows = (values[start : start + WINDOW_SIZE] for start in range(len(values) - WINDOW_SIZE + 1))
    return max([mean, *(float(np.mean(window)) - rule.margin for window in windows)])


def score_track(frames: Sequence[FaceScore], decision: Decision, rule: ClipRule) -> FaceScore:
    """Aggregate one track's frames. The result is in calibrated log odds."""
    scorable = [frame for frame in frames if frame.is_scorable]
    logits = {
        name: rule.calibrate_logit(aggregate_frames([frame.weighted_logits[name] for frame in scorable], rule))
        for name in decision.stackers
    }
    flaws = [flaw for flaw, _ in Counter(flaw for frame in frames for flaw in frame.flaws).most_common(1)]
    size, area = float(np.median([frame.size for frame in frames])), sum(frame.area for frame in frames)
    has_outlier = max(frame.weighted_logit for frame in frames) > decision.fake_above
    return FaceScore(logits, logits, size, area, flaws, bool(scorable), has_outlier_frame=has_outlier)


def compute_member_scores(logits: Mapping[str, float], manifest: Manifest) -> dict[str, float]:
    scores = {
        name: logit_to_probability(manifest.calibrated.members[name].compute_logit(logits))
        for name in logits
        if name in manifest.scoring_models
    }
    vote = compute_vote(scores, manifest.vote_weights)
    return scores if vote is None else scores | {"ensemble": round(vote, 4)}


def get_top_contributor(logits: Mapping[str, float], stacker: Stacker, manifest: Manifest) -> str:
    """Return the scoring member in `logits` with the largest term in `stacker`."""
    weights = {name: stacker.combination.weights.get(name, 0) for name in manifest.scoring_models if name in logits}
    return max((weight > 0, weight * logits[name], name) for name, weight in weights.items())[-1]
