"""The `wavie` and `ensemble` commands: trains a bundle's members from a recipe."""

import logging
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from detector.backbones.base import to_pixels
from detector.backbones.fast import select_prefix
from detector.backbones.registry import BackboneRegistry, measure_activations
from detector.bundle.loading import Bundle, get_shapes
from detector.bundle.manifest import STATISTICS, Manifest
from detector.errors import FacetellError
from detector.inference.predictor import plan_passes
from detector.media.labelled import Example
from detector.members.processing import ProcessingSpec
from train.bundles import record_sample_hashes, update_bundle
from train.data.crops import CropStore
from train.data.features import FeatureCache
from train.data.hashing import sample_balanced
from train.data.index import DataIndex
from train.data.parallel import get_process_state
from train.data.samples import Sample, SampleRecipe, label_by_copy, plan_samples
from train.fit.calibration import plan_validation_samples
from train.fit.stages import MemberTrainer
from train.recipe import Recipe

log = logging.getLogger(__name__)

QUANTIZATION_SAMPLE_COUNT = 12


def initialize_bundle(recipe: Recipe, names: Sequence[str], existing: Bundle | None) -> Bundle:
    """Return `existing`, or an empty bundle, with the specs of the recipe's members in `names`."""
    specs = {name: recipe.members[name] for name in names}
    backbones = {one.backbone: recipe.resolve_backbone(one.backbone) for one in plan_passes(specs)}
    bundle = existing or Bundle(Manifest(crop_config=recipe.crop_config), {STATISTICS: {}})
    old = bundle.manifest
    if old.crop_config != recipe.crop_config or any(
        old.backbones.get(name, spec) != spec for name, spec in backbones.items()
    ):
        raise FacetellError("The bundle in --out has another framing or backbone than the recipe. Use a new directory.")
    members = old.members | specs
    ordered = {name: members[name] for name in (*recipe.members, *members) if name in members}
    try:
        Manifest(backbones=old.backbones | backbones, members=ordered)
    except ValueError as error:
        raise FacetellError(f"The recipe cannot be used: {error}") from error
    return update_bundle(bundle, backbones=old.backbones | backbones, members=ordered, calibration=None)


def fit_members(
    bundle: Bundle,
    recipe: Recipe,
    names: Sequence[str],
    index: DataIndex,
    crops: CropStore,
    start: Bundle | None,
    log_directory: Path,
) -> Bundle:
    """Train the members in `names`. Each continues from the member of the same name in `start`, if there is one."""
    manifest, examples = bundle.manifest, index.select("train")
    stages = {
        name: [stage for stage in recipe.stages[name] if not stage.schedule or stage.schedule.steps] for name in names
    }
    for name in names:
        if name in manifest.scoring_models and not stages[name] and not (start and name in start.manifest.members):
            raise FacetellError(f"The recipe gives {name} 0 steps, so it needs --start with a bundle that has {name}.")
    parts = {STATISTICS: _collect_statistics(bundle, start, crops, examples)}
    cache = FeatureCache(crops, BackboneRegistry(manifest.backbones, parts[STATISTICS], get_process_state().device))
    validation_plan = plan_validation_samples(index.select("validation"), recipe.calibration)
    used: dict[Example, None] = {}
    for name in names:
        trainer = MemberTrainer.create(name, manifest, cache, recipe.seed)
        plans = [plan_samples(examples, recipe.get_sample_recipe(stage)) for stage in stages[name]]
        samples = [_select_samples(plan, name, manifest, crops) for plan in plans]
        if not _load_start_weights(trainer, start):
            trainer.initialize_head(samples[0] if samples else [])
        for number, (stage, stage_samples) in enumerate(zip(stages[name], samples, strict=True), 1):
            validation = _select_samples(validation_plan[: recipe.max_validation_samples], name, manifest, crops)
            resampling = recipe.get_sample_recipe(stage) if stage.resample_augmentation else None
            trainer.train_stage(
                stage, stage_samples, validation, resampling, log_directory=log_directory / f"{name}-{number}"
            )
            used |= dict.fromkeys(sample.example for sample in stage_samples)
        parts[name] = trainer.model.export_weights()
    return record_sample_hashes(update_bundle(bundle, parts), "train", [*used], crops, start)


def _select_samples(planned: Sequence[Sample], name: str, manifest: Manifest, crops: CropStore) -> list[Sample]:
    if isinstance(spec := manifest.members[name], ProcessingSpec):
        planned = [label_by_copy(sample, spec.copies) for sample in planned if not sample.forgery]
    samples = [sample for sample in planned if sample.is_target_type(manifest.scoring_models.get(name, "any"))]
    if planned and not any(sample.label for sample in samples):
        log.warning("No fake has the target type of %s, so it uses all fakes.", name)
        samples = list(planned)
    return crops.resolve_samples(samples, whole_pictures=spec.faceless)


def _load_start_weights(trainer: MemberTrainer, start: Bundle | None) -> bool:
    if not start or trainer.name not in start.manifest.members:
        return False
    backbones = [request.backbone for request in trainer.model.spec.get_feature_requests()]
    is_compatible = all(start.manifest.backbones.get(name) == trainer.manifest.backbones[name] for name in backbones)
    if not is_compatible or get_shapes(start.get_part(trainer.name)) != get_shapes(trainer.model.get_weights()):
        raise FacetellError(f"{trainer.name} in --start has another shape or backbone than in the recipe.")
    trainer.model.load_weights(start.get_part(trainer.name))
    return True


def _collect_statistics(
    bundle: Bundle, start: Bundle | None, crops: CropStore, examples: Sequence[Example]
) -> dict[str, Tensor]:
    """Return activation statistics for int8. Existing ones are kept, since cached features depend on them."""
    manifest, statistics = bundle.manifest, dict[str, Tensor]()
    for name, spec in manifest.backbones.items():
        candidates = (one for one in (bundle, start) if one and one.manifest.backbones.get(name) == spec)
        known = next(filter(None, (select_prefix(one.get_part(STATISTICS), f"{name}.") for one in candidates)), None)
        if not known:
            plan = plan_samples(
                sample_balanced(examples, QUANTIZATION_SAMPLE_COUNT), SampleRecipe(augment_probability=0.5)
            )
            if not (samples := crops.resolve_samples(plan, whole_pictures=True)):
                raise FacetellError("Training needs both real and fake pictures with a face.")
            views = [one.view for one in plan_passes(manifest.members) if one.backbone == name]
            views = [view for view in views if view.size == views[0].size]
            images = [
                crops.load_sample(sample).extract_input(views[row % len(views)]) for row, sample in enumerate(samples)
            ]
            known = measure_activations(spec, to_pixels(images))
        statistics |= {f"{name}.{key}": value for key, value in known.items()}
    return statistics
