"""Score-CAM (Wang et al., 2020) on request: masked passes for some channels of the last block's first norm."""

from collections.abc import Callable

import numpy as np
import torch
from pytorch_grad_cam import ScoreCAM
from scipy.special import softmax
from torch import Tensor, nn

from detector.backbones.base import to_pixels
from detector.faces.cropping import FaceCrop
from detector.inference import threads
from detector.inference.predictor import Predictor
from detector.inference.progress import Progress, ignore_progress
from detector.inference.saliency import SaliencyMap, to_grid

DEFAULT_CHANNELS = 128
SEARCH_ROUND_COUNT = 8


class _MemberModel(nn.Module):
    """Maps pixels to one member's logit. grad-cam hooks this instance's `target_layer`, not a shared model."""

    def __init__(self, predictor: Predictor, member: str, channels: int, progress: Progress) -> None:
        super().__init__()
        self.predictor, self.member, self.channels, self.progress = predictor, member, channels, progress
        spec = predictor.manifest.members[member]
        self.view = spec.view
        # Masked pixels take this value.
        self.baseline = torch.tensor(predictor.manifest.backbones[spec.backbone].mean, device=predictor.device)[
            :, None, None
        ]
        self.target_layer = nn.Identity()
        self.device_parameter = nn.Parameter(
            torch.zeros(1, device=predictor.device)
        )  # grad-cam reads the device from it.
        self.logits: list[float] = []  # Of the unmasked input, then of each masked one.

    def forward(self, pixels: Tensor) -> Tensor:
        with threads.reserve_cores():
            runs = self.predictor.run_members(
                [self.member], {self.view: pixels + self.baseline}, traced=not self.logits
            )
        output, inputs = runs[self.member]
        if inputs[0].activations is not None:
            activations = inputs[0].activations.float().mT  # [1, channels, patches]
            self.channels = min(self.channels, activations.shape[1])
            # Score-CAM assumes non-negative activations: its final ReLU would erase the map of a negative channel.
            self.target_layer(to_grid(activations - activations.amin(2, keepdim=True)))
        self.logits += output.logit.tolist()
        self.progress(len(self.logits), self.channels + 1)
        return output.logit


def search_channels(activations: np.ndarray, budget: int, score: Callable[[list[int]], list[float]]) -> np.ndarray:
    """Return Score-CAM's weights for `activations`, [channels, patches], scoring only `budget` channels.

    The softmax gives nearly all weight to a few masks, and similar masks have similar scores. The first round takes
    the highest-variance channels, and kernel ridge regression from mask to score selects each later round.
    """
    masks = (activations - activations.min(1, keepdims=True)) / (np.ptp(activations, axis=1, keepdims=True) + 1e-8)
    masks -= masks.mean(0)
    kernel = masks @ masks.T
    kernel /= kernel.diagonal().mean() + 1e-8
    priority, step = activations.std(1), max(1, budget // SEARCH_ROUND_COUNT)
    scored: list[int] = []
    scores: list[float] = []
    while len(scored) < budget:
        priority[scored] = -np.inf
        chosen = np.argsort(-priority)[: min(step if scored else 2 * step, budget - len(scored))].tolist()
        scored, scores = scored + chosen, scores + score(chosen)
        centered = np.subtract(scores, np.mean(scores))
        priority = kernel[:, scored] @ np.linalg.solve(kernel[np.ix_(scored, scored)] + np.eye(len(scored)), centered)
    weights = np.zeros(len(activations), np.float32)
    weights[scored] = softmax(scores)
    return weights


class _SearchingScoreCAM(ScoreCAM):
    def get_cam_weights(
        self, pixels: Tensor, layer: nn.Module, targets: list, activations: np.ndarray, gradients: None
    ) -> np.ndarray:
        def score_channels(channels: list[int]) -> list[float]:
            ScoreCAM.get_cam_weights(self, pixels, layer, targets, activations[:, channels], gradients)
            return list(self.model.logits[-len(channels) :])

        return search_channels(activations[0].reshape(activations.shape[1], -1), self.model.channels, score_channels)[
            None
        ]


def compute_score_cam(
    predictor: Predictor,
    crop: FaceCrop,
    member: str,
    channels: int = DEFAULT_CHANNELS,
    progress: Progress = ignore_progress,
) -> SaliencyMap:
    model = _MemberModel(predictor, member, channels, progress)
    cam = _SearchingScoreCAM(model, [model.target_layer])
    cam.batch_size = predictor.batch_size
    pixels = to_pixels([crop.extract_input(model.view)]).to(predictor.device) - model.baseline
    return SaliencyMap(cam(pixels, [nn.Identity()])[0], model.view)
