"""Runs a bundle's members on face crops."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from detector.backbones.base import Backbone, BackboneOutput, to_pixels
from detector.backbones.devices import get_default_device
from detector.backbones.registry import BackboneRegistry
from detector.bundle.loading import Bundle
from detector.faces.cropping import FaceCrop, InputConfig
from detector.inference import threads
from detector.inference.batching import Batcher
from detector.inference.progress import Progress, ignore_progress
from detector.inference.saliency import SaliencyMap, compute_saliency_maps
from detector.members.base import FeatureRequest, MemberSpec, Output

GPU_BATCH_SIZE = 32

FaceInputs = dict[InputConfig, Image.Image]


class PredictionRequest(NamedTuple):
    crop: FaceCrop
    members: tuple[str, ...]
    maps: bool = False


@dataclass(frozen=True)
class Prediction:
    logits: dict[str, float]
    embedding: np.ndarray  # A unit vector over the backbone passes, for tracking.
    maps: dict[str, SaliencyMap]


@dataclass(frozen=True)
class ForwardPass:
    """Identifies a backbone pass. Members with equal ones share it."""

    backbone: str
    view: InputConfig
    adapted_member: str | None

    @classmethod
    def from_request(cls, name: str, spec: MemberSpec, request: FeatureRequest) -> "ForwardPass":
        return cls(request.backbone, spec.view, name if request.adapted else None)


def plan_passes(members: Mapping[str, MemberSpec]) -> dict[ForwardPass, set[str]]:
    """Return the feature names that `members` need from each pass."""
    passes: dict[ForwardPass, set[str]] = {}
    for name, spec in members.items():
        for request in spec.get_feature_requests():
            passes.setdefault(ForwardPass.from_request(name, spec, request), {"final"}).update(request.names)
    return passes


class Predictor:
    def __init__(
        self, bundle: Bundle, device: torch.device | None = None, registry: BackboneRegistry | None = None
    ) -> None:
        self.bundle, self.manifest = bundle, bundle.manifest
        self.registry = registry or bundle.create_registry(device or get_default_device())
        self.device = self.registry.device
        self.batch_size = GPU_BATCH_SIZE if self.device.type == "cuda" else 1  # Batching gains nothing on a CPU.
        self._batcher: Batcher[FaceInputs, Prediction] = Batcher(GPU_BATCH_SIZE)
        self.members = {
            name: bundle.load_member(name).to(self.device).requires_grad_(False) for name in self.manifest.members
        }
        self._adapters = {name: bundle.get_adapter(name) for name in self.members}

    def load_backbones(self, members: Iterable[str]) -> None:
        for forward_pass in plan_passes({name: self.manifest.members[name] for name in members}):
            self._get_backbone(forward_pass)

    def predict(
        self,
        crops: Sequence[FaceCrop],
        members: Sequence[str],
        maps: bool = False,
        progress: Progress = ignore_progress,
    ) -> list[Prediction]:
        return self.run_requests([PredictionRequest(crop, tuple(members), maps) for crop in crops], progress)

    def run_requests(
        self, requests: Sequence[PredictionRequest], progress: Progress = ignore_progress
    ) -> list[Prediction]:
        """Batch the requests that differ only in their crop. `progress` is called while no cores are reserved."""
        rows_by_options: dict[tuple, list[int]] = {}
        for row, request in enumerate(requests):
            rows_by_options.setdefault((request.members, request.maps), []).append(row)
        batches = [batch for rows in rows_by_options.values() for batch in batched(rows, self.batch_size)]
        predictions: dict[int, Prediction] = {}
        while batches:
            worker_count = self._count_workers(len(batches))
            current, batches = batches[:worker_count], batches[worker_count:]
            inputs = ([requests[row] for row in rows] for rows in current)
            for rows, outputs in zip(current, threads.parallel_map(self._run_batch, inputs, worker_count), strict=True):
                predictions.update(zip(rows, outputs, strict=True))
            progress(len(predictions), len(requests))
        return [predictions[row] for row in range(len(requests))]

    def _count_workers(self, task_count: int) -> int:
        return 1 if self.device.type == "cuda" else min(task_count, threads.count_cores())

    def _run_batch(self, requests: Sequence[PredictionRequest]) -> list[Prediction]:
        _, members, maps = requests[0]
        views = {self.manifest.members[name].view for name in members}
        faces = [{view: request.crop.extract_input(view) for view in views} for request in requests]
        predict_batch = partial(self._predict_batch, members, maps)
        return (
            self._batcher.run((*members, maps), predict_batch, faces) if self.batch_size > 1 else predict_batch(faces)
        )

    def _predict_batch(self, members: Sequence[str], maps: bool, faces: Sequence[FaceInputs]) -> list[Prediction]:
        runs = self.run_members(members, {view: to_pixels([face[view] for face in faces]) for view in faces[0]}, maps)

        @torch.no_grad()
        def compute_maps(name: str) -> list[SaliencyMap]:
            output, inputs = runs[name]
            return compute_saliency_maps(self.members[name], inputs, output, self.manifest.members[name].view)

        mapped = [name for name in members if maps and name in self.manifest.scoring_models]
        saliency = dict(
            zip(mapped, threads.parallel_map(compute_maps, mapped, self._count_workers(len(mapped))), strict=True)
        )
        logits = {name: output.logit.tolist() for name, (output, _) in runs.items()}
        finals = {id(inputs[0]): functional.normalize(inputs[0].features["final"]) for _, inputs in runs.values()}
        embeddings = functional.normalize(torch.cat([*finals.values()], 1)).cpu().numpy()
        return [
            Prediction(
                {name: logits[name][row] for name in members}, embedding, {name: saliency[name][row] for name in mapped}
            )
            for row, embedding in enumerate(embeddings)
        ]

    @torch.no_grad()
    def run_members(
        self, members: Sequence[str], pixels: Mapping[InputConfig, Tensor], traced: bool
    ) -> dict[str, tuple[Output, list[BackboneOutput]]]:
        """Return each member's output with its backbone outputs. A shared pass runs once."""
        specs = {name: self.manifest.members[name] for name in members}
        feature_names = plan_passes(specs)

        def estimate_cost(forward_pass: ForwardPass) -> int:
            backbone = self.manifest.backbones[forward_pass.backbone]
            return backbone.layers * (backbone.width * forward_pass.view.size) ** 2

        @torch.no_grad()
        def run_pass(forward_pass: ForwardPass) -> BackboneOutput:
            return self.run_backbone(forward_pass, feature_names[forward_pass], pixels[forward_pass.view], traced)

        passes = sorted(feature_names, key=estimate_cost, reverse=True)  # Longest first balances the workers.
        outputs = dict(
            zip(passes, threads.parallel_map(run_pass, passes, self._count_workers(len(passes))), strict=True)
        )
        inputs = {
            name: [outputs[ForwardPass.from_request(name, spec, request)] for request in spec.get_feature_requests()]
            for name, spec in specs.items()
        }
        return {name: (self.members[name](*(one.features for one in own)), own) for name, own in inputs.items()}

    def run_backbone(
        self, forward_pass: ForwardPass, names: Collection[str], pixels: Tensor, traced: bool
    ) -> BackboneOutput:
        return self._get_backbone(forward_pass)(pixels, names, traced)

    def get_adapter_id(self, forward_pass: ForwardPass) -> str:
        name = forward_pass.adapted_member
        return f"{self.manifest.members[name].lora} {self.manifest.checksums[name]}" if name else ""

    def _get_backbone(self, forward_pass: ForwardPass) -> Backbone:
        adapter = self._adapters.get(forward_pass.adapted_member or "")
        return self.registry.get_backbone(forward_pass.backbone, adapter, self.get_adapter_id(forward_pass))
