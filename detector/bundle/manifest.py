"""A bundle's manifest: the only definition of its models' inputs and of how their outputs are combined."""

from typing import Literal, Self

from pydantic import Field, model_validator

from detector.backbones.base import AnyBackbone
from detector.bundle.calibration import Calibration, Task
from detector.core.results import ForgeryType, Mode
from detector.core.spec import Name, Spec
from detector.errors import BundleError
from detector.faces.cropping import CropConfig
from detector.members.base import AnyMember

FORMAT = 4
STATISTICS = "int8"  # The part with the backbones' activation statistics.
SAMPLE_HASHES = "seen"  # The part with the hashes of the training and validation files.


class Metrics(Spec):
    """Measured on one labelled set in one mode. A rate is None if its class is absent."""

    real: int
    fake: int
    auroc: float | None
    false_positive_rate: float | None = Field(alias="false_alarms")  # Real called likely_fake.
    recall: float | None = Field(alias="caught")  # Fake called likely_fake.
    missed: float | None  # Fake called likely_real.
    uncertain: float
    uncertain_real: float | None = None  # Real called uncertain.
    caption: str | None = None  # Describes the set to visitors.


class Manifest(Spec):
    format: Literal[4] = 4
    version: str = ""
    parent: str | None = None
    feedback_revision: str | None = None
    license: str = "other"
    terms: str = "These weights carry the terms of the data they were trained on."
    sources: tuple[str, ...] = ()  # Of the training data.
    repositories: tuple[str, ...] = ()  # Of the training and validation data.
    crop_config: CropConfig = Field(CropConfig(), alias="framing")
    backbones: dict[Name, AnyBackbone] = {}
    members: dict[Name, AnyMember] = {}
    calibration: Calibration | None = None
    checksums: dict[Name, str] = {}  # SHA-256 of each `<part>.safetensors`.
    figures: dict[Mode, dict[str, Metrics]] = {}

    @model_validator(mode="after")
    def _validate_members(self) -> Self:
        for name, member in self.members.items():
            if name in (STATISTICS, SAMPLE_HASHES, "ensemble"):
                raise ValueError(f"a member cannot be named {name}")
            if missing := {request.backbone for request in member.get_feature_requests()} - set(self.backbones):
                raise ValueError(f"{name} reads the backbone {min(missing)}, which is not listed")
            targets = set(self.backbones[member.backbone].block_modules) - {"norm1", "norm2"}
            if member.lora and not set() < set(member.lora.targets) <= targets:
                raise ValueError(f"{name}.lora.targets must be among {', '.join(sorted(targets))}")
        return self

    def get_member_names(self, task: Task) -> tuple[str, ...]:
        """If no member is marked for it, `clip` falls back to `fast`, and `fast` to `full`."""
        members = self.members
        if task == "picture":
            return tuple(name for name, member in members.items() if member.faceless and member.full)
        if task == "fast_picture":
            return tuple(name for name, member in members.items() if member.faceless and member.fast)
        on_faces = [name for name, member in members.items() if name in self.scoring_models or not member.faceless]
        full = tuple(name for name in on_faces if members[name].full)
        fast = tuple(name for name in on_faces if members[name].fast) or full
        clip = tuple(name for name in on_faces if members[name].clips) or fast
        return {"full": full, "fast": fast, "clip": clip}[task]

    def get_scoring_members(self, task: Task) -> list[str]:
        return [name for name in self.get_member_names(task) if name in self.scoring_models]

    def split_members(self, task: Task) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Return the members that each face needs, and the `faceless` ones, whose logits several faces may share."""
        names = self.get_member_names(task)
        shared = tuple(name for name in names if self.members[name].faceless)
        if set(shared) >= set(self.get_scoring_members(task)):  # Nothing else would score or map each face.
            return names, ()
        return tuple(name for name in names if name not in shared), shared

    def title(self, name: str) -> str:
        """Return the display name of a key in a face's `scores`."""
        return self.members[name].title if name in self.members else "Streams' vote"

    @property
    def scoring_models(self) -> dict[str, ForgeryType]:
        """The target type of each member that has a score and a saliency map."""
        targets = {name: member.target_type for name, member in self.members.items()}
        return {name: target for name, target in targets.items() if target != "drawing" and target != "processing"}

    @property
    def vote_weights(self) -> dict[str, int]:
        return {name: member.vote for name, member in self.members.items() if member.vote}

    @property
    def calibrated(self) -> Calibration:
        if not self.calibration or set(self.calibration.members) != set(self.members):
            raise BundleError("The model is not calibrated. Run `python -m train calibrate` on it.")
        return self.calibration
