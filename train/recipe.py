"""Recipes: TOML files that configure the members, their training samples and their schedules."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import Field, PositiveFloat, model_validator

from detector.backbones.base import BackboneSpec, Source
from detector.core.results import ForgeryType
from detector.core.spec import Name, Spec, get_spec_class
from detector.errors import FacetellError
from detector.faces.cropping import CropConfig
from detector.faces.quality import QualityLimits
from detector.members.base import AnyMember
from detector.members.probe import ProbeSpec
from train.data.parquet import DatasetOptions
from train.data.samples import SampleRecipe
from train.data.swaps import AUTOENCODER

RECIPE_DIRECTORY = Path(__file__).parent / "recipes"


class Schedule(Spec):
    steps: int = Field(ge=0)
    batch_size: int = Field(32, ge=1, alias="batch")
    microbatch_count: int = Field(1, ge=1, alias="chunks")  # Also the most processes that can share a batch.
    learning_rate: float = Field(1e-3, alias="rate")
    weight_decay: float = 0.01
    warmup: float = Field(0.3, ge=0, lt=1)  # The share of a OneCycle schedule. With 0 the learning rate is constant.
    ema: float = 0.999
    max_gradient_norm: float | None = Field(None, alias="max_gradient")
    validation_count: int = Field(4, ge=1)  # Evenly spaced, the last after the final step.
    workers: int | None = Field(None, ge=0)  # Of the DataLoader. By default none on a CPU, and one per core on a GPU.


class Stage(Spec):
    """One optimization run of one member: by gradient descent, or for a probe with no `schedule` in closed form."""

    schedule: Schedule | None = None
    alphas: tuple[PositiveFloat, ...] = Field((0.1, 0.3, 1, 3, 10), min_length=1)  # Ridge penalties to choose from.
    samples: str | None = None  # A table under `samples`. By default, each picture once with no augmentation.
    resample_augmentation: bool = Field(False, alias="fresh")  # At every draw, instead of once for each sample.
    head_only: bool = False  # Freeze the adapter.
    contrastive: float = 0.0  # The weight of the supervised contrastive loss.
    patch_keep_ratio: float = Field(1.0, gt=0, le=1, alias="keep")
    balance: float = 0.3  # A sample's weight is divided by its source's size to this power.
    smoothing: float = 0.0  # Label smoothing.


class CalibrationRecipe(Spec):
    false_positive_rate: float = Field(0.01, gt=0, lt=1, alias="false_alarms")  # Real faces above `fake_above`.
    miss_rate: float = Field(0.04, gt=0, lt=1, alias="misses")  # Fakes below `real_below`.
    clip_false_positive_rate: float = Field(0.02, gt=0, lt=1, alias="clip_false_alarms")
    clip_miss_rate: float = Field(0.05, gt=0, lt=1, alias="clip_misses")
    picture_false_positive_rate: float = Field(0.01, gt=0, lt=1, alias="picture_false_alarms")
    samples: SampleRecipe = SampleRecipe()
    priors: dict[ForgeryType, PositiveFloat] = {}  # The relative frequency of each forgery type; 1 if not listed.
    limits: dict[ForgeryType, QualityLimits] = {}  # `min_sharpness` is fitted unless it is set.
    # With --start: adjust its calibration on the unaugmented faces among this many samples, instead of fitting anew.
    transfer_samples: int = Field(0, ge=0)
    rescale_members: bool = True  # If false, each member's score and vote is the sigmoid of its raw logit.


class RetrainRecipe(Spec):
    replay: int = Field(700, ge=2)  # The maximum number of replay pictures.
    validation: int = Field(900, ge=4)  # A third of them move the thresholds, and the gate uses the others.
    held_back: float = Field(0.15, ge=0, lt=1)  # The share of feedback that only the gate uses.
    feedback_share: float = Field(0.25, gt=0, lt=1)  # Of the batches of a member that is trained by gradient.
    feedback_weight: PositiveFloat = 5  # Of a feedback picture relative to a replay picture, for a probe.
    variations: float = 3  # Augmented samples per feedback face.
    alarm_limit: float = Field(0.015, gt=0, lt=1)  # The increase in false positive rate that the gate must detect.
    recall_limit: float = Field(0.03, gt=0, le=1)  # The largest decrease in recall, or increase in misses, that passes.
    uncertain_limit: float = Field(0.05, gt=0, le=1)  # The largest increase in uncertain verdicts that passes.
    alpha: PositiveFloat = 0.3  # The ridge penalty on a probe's update.
    steps: int = Field(400, ge=1)
    stream_steps: int = Field(100, ge=1)  # For members with an adapter.
    rate: float = Field(0.2, gt=0)  # The learning rate, relative to that of the member's last stage.


class Recipe(Spec):
    seed: int = 0
    kinds: dict[str, str] = {}  # Overrides the data's kind, by source.
    datasets: dict[str, DatasetOptions] = {}  # By location, without its revision.
    crop_config: CropConfig = Field(CropConfig(), alias="framing")
    backbones: dict[Name, Source]
    autoencoder: Source = AUTOENCODER
    samples: dict[str, SampleRecipe] = {}
    members: dict[Name, AnyMember]
    stages: dict[Name, list[Stage]]  # Written in each member's table.
    max_validation_samples: int = Field(400, ge=0)  # For choosing a checkpoint or a ridge penalty.
    min_recorded_groups: int = Field(30, ge=1)  # In a split, divided between its classes, for `evaluate --record`.
    calibration: CalibrationRecipe = CalibrationRecipe()
    retrain: RetrainRecipe = RetrainRecipe()

    @model_validator(mode="before")
    @classmethod
    def _extract_stages(cls, fields: dict[str, Any]) -> dict[str, Any]:
        members = {name: dict(table) for name, table in fields.get("members", {}).items()}
        return fields | {
            "stages": {name: table.pop("stages", []) for name, table in members.items()},
            "members": members,
        }

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        for name, stages in self.stages.items():
            member = self.members[name]
            if not stages and member.target_type != "drawing":
                raise ValueError(f"{name} has no stages")
            if not isinstance(member, ProbeSpec) and not all(stage.schedule for stage in stages):
                raise ValueError(f"each stage of {name} needs a schedule: only a probe has a closed form")
            if member.lora and stages and all(stage.head_only or not stage.schedule for stage in stages):
                raise ValueError(f"{name} has a lora, but no stage with a schedule and without head_only to train it")
            if missing := {stage.samples for stage in stages if stage.samples} - set(self.samples):
                raise ValueError(f"{name} trains on samples.{min(missing)}, which is not defined")
            if missing := {request.backbone for request in member.get_feature_requests()} - set(self.backbones):
                raise ValueError(f"{name} reads backbones.{min(missing)}, which is not defined")
        return self

    def get_sample_recipe(self, stage: Stage) -> SampleRecipe:
        return self.samples[stage.samples] if stage.samples else SampleRecipe()

    def resolve_backbone(self, name: str) -> BackboneSpec:
        source = self.backbones[name]
        try:
            return get_spec_class("detector.backbones", source.kind).from_source(source)
        except (OSError, ValueError, KeyError) as error:
            raise FacetellError(f"The configuration of the backbone {source.repo} cannot be used: {error}") from error


def read_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    """`name` is a built-in recipe or a file. Each override is a TOML line, such as `wavie.wavelet=false`."""
    try:
        fields = _read_fields(name)
        for line in overrides:
            for key, value in tomllib.loads(line).items():  # A member's name is short for `members.NAME`.
                fields = _merge_tables(
                    fields, {"members": {key: value}} if key in fields.get("members", {}) else {key: value}
                )
        return Recipe.model_validate(fields)
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise FacetellError(f"The recipe {name} cannot be used: {error}") from error


def _read_fields(name: str) -> dict:
    path = RECIPE_DIRECTORY / f"{name}.toml"
    fields = tomllib.loads((path if path.exists() else Path(name)).read_text(encoding="utf-8-sig"))
    return _merge_tables(_read_fields(fields.pop("extends")), fields) if "extends" in fields else fields


def _merge_tables(base: dict, changes: dict) -> dict:
    merged = base | {
        key: _merge_tables(base.get(key, {}), value) if isinstance(value, dict) else value
        for key, value in changes.items()
    }
    # Changing `repo` discards the inherited `revision`.
    return {key: value for key, value in merged.items() if key != "revision" or key in changes or "repo" not in changes}
