"""Fits the clip rule on whole clips, sampled and scored as at inference."""

import logging
import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from sklearn.linear_model import LogisticRegression

from detector.bundle.calibration import ClipRule, Decision
from detector.bundle.loading import Bundle
from detector.decision.scoring import WINDOW_SIZE, FaceScore, score_track
from detector.errors import PhotoError
from detector.inference.progress import ignore_progress
from detector.media.files import read_clip
from detector.media.labelled import Example
from detector.video.sampling import analyze_video
from train.data.features import CachedPredictor, FeatureCache
from train.data.parallel import map_distributed
from train.fit.thresholds import check_sample_counts
from train.recipe import CalibrationRecipe

log = logging.getLogger(__name__)

Tracks = list[list[FaceScore]]
MARGIN_QUANTILE = 0.9  # Of real clips. The margin equalizes window maxima and track means at this quantile.


def track_clips(bundle: Bundle, cache: FeatureCache, examples: Sequence[Example]) -> dict[Example, Tracks]:
    """Return the tracks of each clip that has any."""
    predictor = CachedPredictor(bundle, cache)

    def track_clip(example: Example) -> Tracks:
        try:
            with read_clip(example.path) as clip:
                video = analyze_video(clip, cache.crops.face_detector, predictor, "full", False, ignore_progress)
        except (PhotoError, OSError) as error:
            log.warning("Skipped %s: %s", example.path, error)
            return []
        return [[detection.score for detection in track] for track in video.tracks]

    pairs = zip(examples, map_distributed(track_clip, examples, "Scoring clips"), strict=True)
    return {example: tracks for example, tracks in pairs if tracks}


def fit_clip_rule(clips: dict[Example, Tracks], decision: Decision, recipe: CalibrationRecipe) -> ClipRule:
    check_sample_counts(list(clips), recipe, clips=True)
    is_fake = np.array([example.label == 1 for example in clips])
    real = [
        [frame for frame in tracks[0] if frame.is_scorable] for example, tracks in clips.items() if not example.label
    ]
    real = [track for track in real if len(track) >= WINDOW_SIZE]
    rule = ClipRule(margin=0, real_below=0, fake_above=0, multi_face_penalty=decision.multi_face_penalty)
    means = [max(fmean(frame.weighted_logits[name] for frame in track) for name in decision.stackers) for track in real]
    maxima = [score_track(track, decision, rule).logit for track in real]
    margin = np.quantile(maxima or [0], MARGIN_QUANTILE) - np.quantile(means or [0], MARGIN_QUANTILE)
    rule = rule.model_copy(update={"margin": max(0.0, float(margin))})

    def score_clip(tracks: Tracks) -> float:
        scores = [score_track(track, decision, rule) for track in tracks]
        total_area = sum(score.area for score in scores)
        return max(score.logit + rule.multi_face_penalty * math.log(score.area / total_area) for score in scores)

    logits = np.array([*map(score_clip, clips.values())])
    regression = LogisticRegression(class_weight="balanced").fit(logits[:, None], is_fake)
    slope = max(float(regression.coef_[0, 0]), 0.1)
    offset = -float(regression.intercept_[0]) / slope
    above = float(np.quantile(logits[~is_fake], 1 - recipe.clip_false_positive_rate, method="higher"))
    below = float(np.quantile(logits[is_fake], recipe.clip_miss_rate, method="lower"))
    thresholds = {"fake_above": max(above, offset, 1e-3), "real_below": min(below, offset, 0)}
    return rule.model_copy(update=thresholds | {"logit_offset": offset, "slope": slope})
