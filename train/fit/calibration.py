"""Fits a bundle's stackers, quality limits and thresholds on validation data."""

import logging
from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from detector.bundle.calibration import PICTURE_TASKS, Calibration, Decision, LinearCombination, Stacker, Task
from detector.bundle.loading import Bundle
from detector.bundle.manifest import Manifest
from detector.core.results import ForgeryType
from detector.errors import FacetellError
from detector.faces.quality import QualityLimits
from detector.media.labelled import Example
from train.bundles import exclude_fitted, record_sample_hashes, update_bundle
from train.data.features import FeatureCache
from train.data.hashing import hash_to_unit_interval
from train.data.index import DataIndex
from train.data.samples import Sample, plan_samples
from train.fit.clips import fit_clip_rule, track_clips
from train.fit.predictions import FACE_TASKS, Predictions, predict_samples
from train.fit.sampling import compute_balanced_weights
from train.fit.thresholds import (
    check_sample_counts,
    count_groups,
    fit_decision,
    get_min_sample_count,
    transfer_calibration,
    transfer_clip_rule,
)
from train.recipe import CalibrationRecipe

log = logging.getLogger(__name__)

L2_PENALTY = 0.3  # Relative to one sample's loss. It bounds the weights of correlated members.
SOURCE_BALANCE = 0.3
SHARPNESS_QUANTILE = 0.005


def fit_combination(predictions: Predictions, members: Sequence[str], prior_odds: float = 1.0) -> LinearCombination:
    """Fit a logistic regression with non-negative weights, at `prior_odds` of a fake."""
    labels = predictions.labels
    weights = compute_balanced_weights(predictions.samples, SOURCE_BALANCE) * np.where(labels, prior_odds, 1)
    inputs = np.stack([predictions.logits[name] for name in members], 1)
    mean, deviation = inputs.mean(0), inputs.std(0) + 1e-6
    design = np.c_[(inputs - mean) / deviation, np.ones(len(labels))]
    penalty = np.r_[np.full(len(members), L2_PENALTY / len(labels)), 0] * min(1, (len(members) - 1) / 2 + 0.1)

    def compute_loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        logits = design @ values
        loss = weights @ (np.logaddexp(0, logits) - labels * logits) + penalty @ values**2
        return loss, design.T @ (weights * (expit(logits) - labels)) + 2 * penalty * values

    values = minimize(
        compute_loss, np.zeros(len(members) + 1), jac=True, bounds=[(0, None)] * len(members) + [(None, None)]
    ).x
    slopes = values[:-1] / deviation
    return LinearCombination(
        weights=dict(zip(members, slopes.tolist(), strict=True)), bias=float(values[-1] - slopes @ mean)
    )


def fit_stackers(
    manifest: Manifest, task: Task, predictions: Predictions, recipe: CalibrationRecipe
) -> dict[ForgeryType, Stacker]:
    """Fit one stacker for each target type, on its members and those with the target type `any` or `processing`."""
    corrections = [one for one in manifest.get_member_names(task) if manifest.members[one].target_type == "processing"]
    targets = {name: manifest.scoring_models[name] for name in manifest.get_scoring_members(task)}
    types: list[ForgeryType] = [target for target in dict.fromkeys(targets.values()) if target != "any"]
    types = types if len(types) > 1 else ["any"]
    priors = {name: recipe.priors.get(name, 1) for name in types}
    pairs = zip(predictions.qualities, predictions.samples, strict=True)
    sharpness = float(
        np.quantile([one.sharpness for one, sample in pairs if not sample.augmentation] or [0], SHARPNESS_QUANTILE)
    )
    stackers = {}
    for forgery_type, prior in priors.items():
        members = [name for name, target in targets.items() if forgery_type == "any" or target in (forgery_type, "any")]
        members += corrections
        limits = recipe.limits.get(forgery_type, QualityLimits())
        stackers[forgery_type] = Stacker(
            combination=fit_combination(predictions.select_type(forgery_type), members, prior / sum(priors.values())),
            limits=limits.model_copy(update={"min_sharpness": limits.min_sharpness or sharpness}),
        )
    return stackers


def _fit_picture_decision(
    bundle: Bundle, cache: FeatureCache, task: Task, samples: Sequence[Sample], recipe: CalibrationRecipe
) -> Decision | None:
    manifest, examples = bundle.manifest, [sample.example for sample in samples]
    if not (members := manifest.get_scoring_members(task)):
        return None
    required = get_min_sample_count(recipe.picture_false_positive_rate)
    if count_groups(examples, 0) < required or count_groups(examples, 1) < required / 4:
        log.warning(
            "Whole pictures get no verdict: "
            "that needs %d real and %d fake validation pictures with no face or several.",
            required,
            -(-required // 4),
        )
        return None
    predictions = predict_samples(bundle, cache, samples, [task])
    stackers: dict[ForgeryType, Stacker] = {"generated": Stacker(combination=fit_combination(predictions, members))}
    recipe = recipe.model_copy(update={"false_positive_rate": recipe.picture_false_positive_rate})
    return fit_decision(stackers, predictions, manifest.sources, recipe)


def _fit_calibration(
    bundle: Bundle, cache: FeatureCache, samples: Sequence[Sample], recipe: CalibrationRecipe
) -> Calibration:
    check_sample_counts([sample.example for sample in samples], recipe)
    manifest, predictions = bundle.manifest, predict_samples(bundle, cache, samples)

    def fit_member_scale(name: str) -> LinearCombination:
        if name not in manifest.scoring_models or not recipe.rescale_members:
            return LinearCombination(weights={name: 1}, bias=0)
        return fit_combination(predictions.select_type(manifest.scoring_models[name]), [name])

    modes = {
        task: fit_decision(fit_stackers(manifest, task, predictions, recipe), predictions, manifest.sources, recipe)
        for task in FACE_TASKS
    }
    return Calibration(members={name: fit_member_scale(name) for name in manifest.members}, modes=modes)


def _transfer_from_start(bundle: Bundle, start: Bundle, cache: FeatureCache, samples: Sequence[Sample]) -> Calibration:
    manifest = bundle.manifest
    if manifest.scoring_models != start.manifest.scoring_models:
        raise FacetellError("calibration.transfer_samples needs the same scoring members in --out and in --start.")
    before, after = (predict_samples(one, cache, samples) for one in (start, bundle))
    calibration = transfer_calibration(start.manifest.calibrated, before, after)
    full, clip_members = calibration.modes["full"], manifest.get_member_names("clip")

    def restrict_to_clips(stacker: Stacker) -> Stacker:
        """Replace each member that clips do not run by its mean logit on real faces."""
        weights = stacker.combination.weights
        means = {name: 0 if name in clip_members else after.logits[name][after.labels == 0].mean() for name in weights}
        kept = {name: weight for name, weight in weights.items() if name in clip_members}
        combination = LinearCombination(weights=kept, bias=stacker.combination.compute_logit(means))
        return stacker.model_copy(update={"combination": combination})

    clip = full.model_copy(update={"stackers": {name: restrict_to_clips(one) for name, one in full.stackers.items()}})
    unscaled = {name: LinearCombination(weights={name: 1}, bias=0) for name in manifest.members}
    members = {name: calibration.members.get(name, identity) for name, identity in unscaled.items()}
    return Calibration(members=members, modes={"clip": clip} | calibration.modes)


def plan_validation_samples(examples: Sequence[Example], recipe: CalibrationRecipe) -> list[Sample]:
    """Return the samples in hash order, so that any prefix is a random subset."""
    return sorted(
        plan_samples(examples, recipe.samples), key=lambda sample: hash_to_unit_interval(sample.example.group)
    )


def calibrate_bundle(
    bundle: Bundle, cache: FeatureCache, index: DataIndex, recipe: CalibrationRecipe, start: Bundle | None = None
) -> Bundle:
    """With no validation clips, the clip rule is transferred from `start`, if it has one."""
    examples = set(exclude_fitted(bundle, index.select("validation"), cache.crops, "train"))
    plan = [
        sample for sample in plan_validation_samples(index.select("validation"), recipe) if sample.example in examples
    ]
    samples = cache.crops.resolve_samples(plan, whole_pictures=True)
    face_samples = [sample for sample in samples if not sample.is_whole_picture]
    if start and recipe.transfer_samples:
        subset = set(plan[: recipe.transfer_samples])
        calibration = _transfer_from_start(
            bundle, start, cache, [one for one in face_samples if one in subset and not one.augmentation]
        )
    else:
        calibration = _fit_calibration(bundle, cache, face_samples, recipe)
    for task in PICTURE_TASKS.values():
        if picture := _fit_picture_decision(
            bundle, cache, task, [one for one in samples if one.is_whole_picture], recipe
        ):
            calibration = calibration.model_copy(update={"modes": calibration.modes | {task: picture}})
    used = [sample.example for sample in samples]
    if clips := exclude_fitted(bundle, index.select("validation", is_clip=True), cache.crops, "train"):
        tracks = track_clips(update_bundle(bundle, calibration=calibration), cache, clips)
        calibration = calibration.model_copy(
            update={"clips": fit_clip_rule(tracks, calibration.get_frame_decision("full"), recipe)}
        )
        used += tracks
    elif start and start.manifest.calibration:
        calibration = transfer_clip_rule(start.manifest.calibration, calibration)
    return record_sample_hashes(update_bundle(bundle, calibration=calibration), "validation", used, cache.crops, start)
