"""Measures a bundle on held-out examples, through the serving code."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from detector.bundle.loading import Bundle
from detector.core.results import Mode
from detector.errors import FacetellError
from train.data.features import FeatureCache
from train.data.index import DataIndex
from train.evaluation.conditions import CONDITIONS
from train.evaluation.metrics import compute_rate
from train.evaluation.results import EvaluationResults
from train.evaluation.splits import CLIP_SUFFIX, HeldOutSplit
from train.evaluation.studies import deletion, drift, recovery, wavie
from train.evaluation.studies.context import StudyContext
from train.recipe import Recipe

PRIMARY_SPLIT = "hard/test"  # If present, it is reported first, and so is the split that is perturbed.
STUDIES = {
    "recovery": recovery.measure_recovery,
    "drift": drift.measure_drift,
    "deletion": deletion.run_deletion_test,
    "shown": deletion.run_shown_map_test,
    "embeddings": wavie.project_embeddings,
    "ablations": wavie.run_ablations,
}


@dataclass(frozen=True)
class EvaluationConfig:
    index: DataIndex
    conditions: Sequence[str]
    studies: Sequence[str]
    sample_count: int
    channel_count: int


@dataclass(frozen=True)
class Evaluation:
    report: dict
    results: dict[Mode, dict[str, EvaluationResults]]  # By mode, then by split name.
    captions: dict[str, str]  # By split name.


def evaluate_bundle(
    bundle: Bundle, cache: FeatureCache, splits: Mapping[str, HeldOutSplit], recipe: Recipe, config: EvaluationConfig
) -> Evaluation:
    detector, names = cache.create_detector(bundle), sorted(splits, key=lambda name: name != PRIMARY_SPLIT)
    captions = {name: splits[name].caption for name in names}
    clean = {name: EvaluationResults.collect(detector, cache, splits[name].examples, "full") for name in names}
    if empty := [name for name, results in clean.items() if not results.examples]:
        raise FacetellError(f"No picture in {empty[0]} could be read.")
    clips = {name: clean.pop(name) for name in names if name.endswith(CLIP_SUFFIX)}
    fast = {name: EvaluationResults.collect(detector, cache, one.examples, "fast") for name, one in clean.items()}
    full, flip_rates = {}, {}
    for position, (name, results) in enumerate(clean.items()):
        full[name] = results
        for condition in () if position else config.conditions:
            key = f"{name}, {condition}"
            full[key] = EvaluationResults.collect(detector, cache, results.examples, "full", condition)
            flip_rates[key] = _compute_flip_rate(results, full[key])
            captions[key] = f"{captions[name]}, {CONDITIONS[condition].caption}"
    modes: dict[Mode, dict[str, EvaluationResults]] = {"full": full | clips, "fast": fast}
    report: dict = {"model": bundle.manifest.version, "opposite": flip_rates}
    for mode, by_split in modes.items():
        report[mode] = {name: results.create_breakdown() for name, results in by_split.items()}
    context = StudyContext(detector, cache, recipe, config.index, clean, config.sample_count, config.channel_count)
    if context.two_class_results:
        report |= {name: STUDIES[name](context) for name in config.studies}
    return Evaluation(report, modes, captions)


def _compute_flip_rate(clean: EvaluationResults, perturbed: EvaluationResults) -> float:
    """Return the fraction of verdicts that changed between `likely_real` and `likely_fake`."""
    verdicts = {example: result["verdict"] for example, result in zip(clean.examples, clean.results, strict=True)}
    pairs = zip(perturbed.examples, perturbed.results, strict=True)
    return compute_rate([{verdicts[one], new["verdict"]} == {"likely_real", "likely_fake"} for one, new in pairs]) or 0
