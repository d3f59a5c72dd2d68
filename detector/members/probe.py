"""A linear probe on the features of several blocks."""

import torch
from torch import Tensor, nn

from detector.backbones.base import Features
from detector.members.base import Backbones, FeatureRequest, MemberSpec, Output, StandardizedMember


class ProbeSpec(MemberSpec):
    """Blocks are indexed from 0."""

    blocks: tuple[int, ...] = (9, 11, 13, 15, 17, 19, 21, 23)  # Blocks whose CLS token is used.
    pooled: tuple[int, ...] = (15, 19, 21, 23)  # Blocks whose patch mean and standard deviation are used.

    def reads(self) -> tuple[FeatureRequest, ...]:
        return (FeatureRequest(self.backbone, ("cls", *(f"pooled.{block}" for block in self.pooled))),)

    def count_channels(self, backbones: Backbones) -> int:
        return (len(self.blocks) + 2 * len(self.pooled)) * backbones[self.backbone].width

    def build(self, backbones: Backbones) -> "Probe":
        return Probe(self, self.count_channels(backbones))


class Probe(StandardizedMember):
    def __init__(self, spec: ProbeSpec, channel_count: int) -> None:
        super().__init__(channel_count)
        self.spec = spec
        # The dot product is divided by sqrt(channel_count), so that hyperparameters do not depend on the width.
        self.weights, self.bias = nn.Parameter(torch.zeros(channel_count)), nn.Parameter(torch.zeros(1))

    def concatenate_features(self, features: Features) -> Tensor:
        cls = features["cls"][:, list(self.spec.blocks)].flatten(1)
        return torch.cat([cls, *(features[f"pooled.{block}"] for block in self.spec.pooled)], 1)

    def forward(self, features: Features) -> Output:
        # Not a matrix product, which autocast would compute in low precision.
        return Output(
            (self.standardize_features(features) * self.weights).sum(1) / len(self.weights) ** 0.5 + self.bias
        )


SPEC = ProbeSpec
