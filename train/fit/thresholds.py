"""Sets thresholds on weighted logits, at rates that the sample size supports."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from detector.bundle.calibration import Calibration, Decision, LinearCombination, OperatingPoint
from detector.bundle.loading import Bundle
from detector.decision.scoring import Stackers
from detector.errors import FacetellError
from detector.media.labelled import Example
from train.bundles import update_bundle
from train.fit.predictions import Predictions
from train.recipe import CalibrationRecipe

ALPHA = 0.05
FALSE_POSITIVE_RATES = (0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.1, 0.2)
MIN_FAKE_ABOVE = math.log(3)  # A score of 0.75.
TAIL_SHARE = 0.1


def get_min_sample_count(rate: float) -> int:
    """Return the sample size at which zero errors reject a true rate of `rate` at significance level ALPHA."""
    return math.ceil(math.log(ALPHA) / math.log1p(-rate))


def count_groups(examples: Sequence[Example], label: int) -> int:
    return len({example.group for example in examples if example.label == label})


def check_sample_counts(examples: Sequence[Example], recipe: CalibrationRecipe, clips: bool = False) -> None:
    prefix, noun = ("clip_", "clips") if clips else ("", "pictures")
    for label, (name, key) in enumerate((("real", f"{prefix}false_alarms"), ("fake", f"{prefix}misses"))):
        rate = recipe.model_dump()[key]
        if (count := count_groups(examples, label)) < get_min_sample_count(rate):
            raise FacetellError(
                f"calibration.{key}={rate:g} needs at least {get_min_sample_count(rate)} {name} validation {noun} from "
                f"different groups, and there are {count}. Add {noun}, or --set a higher rate."
            )


def fit_decision(
    stackers: Stackers, predictions: Predictions, trained_sources: Collection[str], recipe: CalibrationRecipe
) -> Decision:
    logits, examples = predictions.compute_weighted_logits(stackers), [sample.example for sample in predictions.samples]
    is_real = predictions.labels == 0
    is_unseen_real = is_real & np.array([example.source not in trained_sources for example in examples])
    is_fake = np.array([example.label == 1 for example in examples])  # Synthetic swaps would overstate recall.
    subsets = [
        (rows, count_groups([examples[row] for row in np.flatnonzero(rows)], 0)) for rows in (is_real, is_unseen_real)
    ]

    def fit_point(rate: float) -> OperatingPoint:
        """Hold `rate` on all real samples, and also on those from unseen sources if there are enough."""
        supported = (rows for rows, count in subsets if count >= get_min_sample_count(rate))
        threshold = max(
            MIN_FAKE_ABOVE, *(float(np.quantile(logits[rows], 1 - rate, method="higher")) for rows in supported)
        )
        return OperatingPoint(
            false_positive_rate=rate, recall=float((logits[is_fake] > threshold).mean()), fake_above=threshold
        )

    rates = {*FALSE_POSITIVE_RATES, recipe.false_positive_rate}
    # Real logits have an exponential tail. Its scale is the increase in their maximum per unit of ln(face count).
    tail_scale = _compute_tail_mean(logits[is_real]) - float(np.quantile(logits[is_real], 1 - TAIL_SHARE))
    return Decision(
        stackers=dict(stackers),
        real_below=min(0.0, float(np.quantile(logits[is_fake], recipe.miss_rate, method="lower"))),
        fake_above=fit_point(recipe.false_positive_rate).fake_above,
        multi_face_penalty=max(1.0, tail_scale),
        points=tuple(fit_point(rate) for rate in sorted(rates) if subsets[0][1] >= get_min_sample_count(rate)),
    )


def transfer_calibration(calibration: Calibration, before: Predictions, after: Predictions) -> Calibration:
    """Recalibrate retrained members on a sample that is too small to refit thresholds.

    Each member is rescaled to its previous class means. Each threshold moves, either way, as its class's tail did.
    """

    def rescale(combination: LinearCombination, old: Predictions, new: Predictions) -> LinearCombination:
        weights, bias, is_real = dict(combination.weights), combination.bias, old.labels == 0
        for name in [name for name in weights if name in old.logits]:
            old_logits, new_logits = old.logits[name], new.logits[name]
            gaps = [float(logits[~is_real].mean() - logits[is_real].mean()) for logits in (old_logits, new_logits)]
            scale = gaps[0] / gaps[1] if min(gaps) > 0 else 1.0
            bias += weights[name] * float(old_logits[is_real].mean() - scale * new_logits[is_real].mean())
            weights[name] *= scale
        return LinearCombination(weights=weights, bias=bias)

    def transfer_decision(decision: Decision) -> Decision:
        stackers = {
            name: one.model_copy(
                update={"combination": rescale(one.combination, before.select_type(name), after.select_type(name))}
            )
            for name, one in decision.stackers.items()
        }
        old, new = before.compute_weighted_logits(decision.stackers), after.compute_weighted_logits(stackers)
        is_real = before.labels == 0
        real_shift = _compute_tail_mean(new[is_real]) - _compute_tail_mean(old[is_real])
        fake_shift = _compute_tail_mean(-old[~is_real]) - _compute_tail_mean(-new[~is_real])
        return Decision(
            stackers=stackers,
            real_below=min(0, decision.real_below + fake_shift),
            fake_above=max(min(MIN_FAKE_ABOVE, decision.fake_above), decision.fake_above + real_shift),
            multi_face_penalty=decision.multi_face_penalty,
        )

    transferred = Calibration(
        members={name: rescale(combination, before, after) for name, combination in calibration.members.items()},
        modes={task: transfer_decision(decision) for task, decision in calibration.modes.items()},
    )
    return transfer_clip_rule(calibration, transferred)


def transfer_clip_rule(old: Calibration, new: Calibration) -> Calibration:
    """Return `new` with `old`'s clip rule, its thresholds shifted as those for frames were."""
    rule = old.clips and old.clips.shift_thresholds(old.get_frame_decision("full"), new.get_frame_decision("full"))
    return new.model_copy(update={"clips": rule})


def _compute_tail_mean(values: np.ndarray) -> float:
    return float(values[values >= np.quantile(values, 1 - TAIL_SHARE)].mean())


def select_operating_point(bundle: Bundle, false_positive_rate: float) -> Bundle:
    """Return `bundle` with each mode's `fake_above` taken from its operating points."""
    calibration = bundle.manifest.calibrated
    modes = dict(calibration.modes)
    for mode in ("full", "fast"):
        thresholds = {point.false_positive_rate: point.fake_above for point in modes[mode].points}
        if false_positive_rate not in thresholds:
            raise FacetellError(
                f"{false_positive_rate:g} is not in the bundle's table. To add it, calibrate at that rate on at least "
                f"{get_min_sample_count(false_positive_rate)} real pictures."
            )
        modes[mode] = modes[mode].model_copy(update={"fake_above": thresholds[false_positive_rate]})
    return update_bundle(bundle, calibration=calibration.model_copy(update={"modes": modes}))
