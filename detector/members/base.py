"""The member interface. Inference, saliency, training, calibration and the pages use members only through it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field, SerializeAsAny
from torch import Tensor, nn

from detector.backbones.adapters import LoraSpec
from detector.backbones.base import BackboneSpec, Features
from detector.core.results import ForgeryType
from detector.core.spec import Name, Spec, create_kind_validator
from detector.faces.cropping import InputConfig

Backbones = Mapping[str, BackboneSpec]

MIN_SCENE_SCALE = 2
TARGET_DESCRIPTIONS = {
    "swap": "signs of a swapping tool",
    "video": "signs of a swap in video",
    "generated": "signs of an AI generator",
    "any": "any kind of fake",
    "drawing": "signs of a drawing",
    "processing": "signs of benign processing",
}


@dataclass(frozen=True)
class FeatureRequest:
    backbone: str
    names: tuple[str, ...]
    adapted: bool = False  # Computed with the member's adapter. Other requests share one pass, and can be cached.


Read = FeatureRequest  # The documented name.


@dataclass(frozen=True)
class Output:
    logit: Tensor  # [batch]: of the class "fake".
    embedding: Tensor | None = None  # For a contrastive loss.
    patches: Tensor | None = None  # [batch, patches]: the member's own saliency, in place of the backbone's.


class Member(nn.Module):
    """The head of one model in the ensemble."""

    def forward(self, *features: Any) -> Output:
        """Take one `Features` for each of the spec's feature requests."""
        raise NotImplementedError

    def initialize(self, sample: Sequence[Features]) -> None:
        """Set buffers from a `sample` of the first request's features, once, before training."""


class MemberSpec(Spec):
    method: ClassVar[str] = "Looks for patterns"  # The start of its description for visitors.

    kind: Name
    title: str
    # The fakes that it trains on, and the stackers that may use it. A `drawing` member only rejects non-photographs,
    # and a `processing` member only corrects the stackers.
    target_type: ForgeryType | Literal["drawing", "processing"] = Field("any", alias="finds")
    backbone: Name
    view: InputConfig
    lora: LoraSpec | None = None  # Fine-tunes `backbone` for this member.
    full: bool = True  # Runs in mode `full`.
    fast: bool = False  # Runs in mode `fast`.
    clips: bool = False  # Runs on clips. If no member sets this, the `fast` members do.
    faceless: bool = False  # Runs on the whole picture too. A `drawing` member then runs only there.
    vote: int = Field(0, ge=0)  # Its weight in the ensemble paper's vote.

    def reads(self) -> tuple[FeatureRequest, ...]:
        """Declare the features that `forward` takes. Subclasses override this documented method."""
        raise NotImplementedError

    def build(self, backbones: Backbones) -> Member:
        raise NotImplementedError

    def get_feature_requests(self) -> tuple[FeatureRequest, ...]:
        """Return `reads()`, with the request to `backbone` marked as adapted if the member has a LoRA."""
        return tuple(
            FeatureRequest(one.backbone, one.names, bool(self.lora) and index == 0)
            for index, one in enumerate(self.reads())
        )

    @property
    def description(self) -> str:
        region = "the face and the scene around it" if self.view.scale > MIN_SCENE_SCALE else "the face"
        return f"{self.method}, in {region}, for {TARGET_DESCRIPTIONS[self.target_type]}."


AnyMember = Annotated[SerializeAsAny[MemberSpec], create_kind_validator("detector.members")]


class StandardizedMember(Member):
    """A member that standardizes each input channel to mean 0 and standard deviation 1."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.mean, self.scale = nn.Buffer(torch.zeros(channel_count)), nn.Buffer(torch.ones(channel_count))

    def concatenate_features(self, features: Features) -> Tensor:
        """Return a new tensor with the channels last."""
        raise NotImplementedError

    def standardize_features(self, features: Features) -> Tensor:
        return self.concatenate_features(features).sub_(self.mean).mul_(self.scale)

    def initialize(self, sample: Sequence[Features]) -> None:
        rows = torch.cat([self.concatenate_features(features).flatten(0, -2) for features in sample])
        self.mean.copy_(rows.mean(0))
        self.scale.copy_(1 / (rows.std(0) + 1e-2))
