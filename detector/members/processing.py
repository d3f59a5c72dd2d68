"""A probe for benign processing, such as denoising or a lossy codec, that raises other members' logits in both classes.

Its output is 0 for an unprocessed face and negative for a processed one, so a stacker can subtract that increase. A
linear member cannot do so itself without counting the absence of processing as evidence of a fake.
"""

from typing import Literal

from pydantic import Field

from detector.backbones.base import Features
from detector.members.base import Backbones, Output
from detector.members.probe import Probe, ProbeSpec

ONSET_LOGIT = -2.0  # Nearly all unprocessed faces score below it. The probe's targets are ±4.


class ProcessingSpec(ProbeSpec):
    target_type: Literal["processing"] = Field("processing", alias="finds")
    copies: tuple[str, ...] = Field(min_length=1)  # The kinds of training copy that it learns to detect.

    def build(self, backbones: Backbones) -> Probe:
        return Processing(self, self.count_channels(backbones))


class Processing(Probe):
    def forward(self, features: Features) -> Output:
        return Output((ONSET_LOGIT - super().forward(features).logit).clamp(max=0))


SPEC = ProcessingSpec
