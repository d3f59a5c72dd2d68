"""MTCNN's cascade, on facenet-pytorch's networks, weights and box arithmetic.

It returns the same detections as the library's `detect_face`. That function resamples the full image for each pyramid
level and each candidate in turn, which takes most of its time. Here one integral image serves all of them.
"""

from importlib.resources import files

import cv2
import numpy as np
import torch
from facenet_pytorch import ONet, PNet, RNet
from facenet_pytorch.models.utils.detect_face import batched_nms_numpy, bbreg, generateBoundingBox, rerec
from torch import Tensor, nn
from torchvision.ops import nms

STAGE_THRESHOLDS = (0.6, 0.7, 0.7)
PYRAMID_FACTOR = 0.709
INPUT_SIZES = (12, 24, 48)  # Of the three networks.
LEVEL_IOU, STAGE_IOU = 0.5, 0.7  # For non-maximum suppression.
CANDIDATE_BATCH_SIZE = 512


class Mtcnn(nn.Module):
    """Replaces the library's class, which fails to load on PyTorch 2.16 and keeps `min_face_size` as shared state."""

    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.ModuleList(network(pretrained=False) for network in (PNet, RNet, ONet))
        for name, stage in zip(("pnet", "rnet", "onet"), self.stages, strict=True):
            # These legacy pickles fail with `weights_only`. They ship in the pinned package, like its code.
            with files("facenet_pytorch").joinpath("data", f"{name}.pt").open("rb") as file:
                stage.load_state_dict(torch.load(file, weights_only=False))
        # In float32 these layers' rounding depends on the thread count, which would shift boxes and scores.
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Softmax):
                layer.double().register_forward_pre_hook(lambda _, inputs: inputs[0].double())
                layer.register_forward_hook(lambda _, __, output: output.float())

    def forward(self, pixels: np.ndarray, min_size: float) -> tuple[np.ndarray, np.ndarray]:
        """Take uint8 RGB `pixels`. Return boxes with confidences, shape [N, 5], and landmarks, shape [N, 5, 2]."""
        integral = torch.from_numpy(cv2.integral(np.ascontiguousarray(pixels))).to(next(self.parameters()).device)
        boxes, (offsets,) = self._score_candidates(1, integral, self._propose_boxes(integral, min_size))
        kept = nms(boxes[:, :4], boxes[:, 4], STAGE_IOU)
        boxes, (offsets, points) = self._score_candidates(2, integral, rerec(bbreg(boxes[kept], offsets[kept])))
        sides = boxes[:, None, 2:4] - boxes[:, None, :2] + 1
        landmarks = sides * points.unflatten(1, (2, 5)).mT + boxes[:, None, :2] - 1
        boxes = bbreg(boxes, offsets)
        kept = batched_nms_numpy(boxes[:, :4], boxes[:, 4], torch.zeros(len(boxes)), STAGE_IOU, "Min")
        return boxes[kept].cpu().double().numpy(), landmarks[kept].cpu().double().numpy()

    def _propose_boxes(self, integral: Tensor, min_size: float) -> Tensor:
        height, width, scale = integral.shape[0] - 1, integral.shape[1] - 1, INPUT_SIZES[0] / min_size
        levels = [torch.empty(0, 9, device=integral.device)]
        while min(height, width) * scale >= INPUT_SIZES[0]:
            offsets, scores = self.stages[0](_resample_image(integral, int(height * scale + 1), int(width * scale + 1)))
            boxes, _ = generateBoundingBox(offsets, scores[:, 1], scale, STAGE_THRESHOLDS[0])
            levels.append(boxes[nms(boxes[:, :4], boxes[:, 4], LEVEL_IOU)])
            scale *= PYRAMID_FACTOR
        boxes = torch.cat(levels)
        boxes = boxes[nms(boxes[:, :4], boxes[:, 4], STAGE_IOU)]
        boxes[:, :4] += boxes[:, 5:] * (boxes[:, 2:4] - boxes[:, :2]).repeat(1, 2)
        return rerec(boxes[:, :5])

    def _score_candidates(self, stage: int, integral: Tensor, boxes: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the boxes that pass `stage`, with its confidences, and its other outputs for them."""
        image_size = torch.tensor([integral.shape[1] - 1, integral.shape[0] - 1], device=boxes.device)
        starts, ends = boxes[:, :2].long().clamp(min=1) - 1, torch.minimum(boxes[:, 2:4].long(), image_size)
        is_valid = (ends > starts).all(1)
        batches = zip(*(one[is_valid].split(CANDIDATE_BATCH_SIZE) for one in (starts, ends)), strict=True)
        inputs = (_resample_boxes(integral, start, end, INPUT_SIZES[stage]) for start, end in batches)
        outputs = [self._run_stage(stage, batch) for batch in inputs]
        *regressions, scores = map(torch.cat, zip(*outputs, strict=True))
        passed = scores[:, 1] > STAGE_THRESHOLDS[stage]
        return torch.cat([boxes[is_valid, :4], scores[:, 1:]], 1)[passed], [one[passed] for one in regressions]

    def _run_stage(self, stage: int, inputs: Tensor) -> list[Tensor]:
        """The library's networks fail on an empty batch, so it is padded to one row."""
        padded = inputs if len(inputs) else inputs.new_zeros(1, *inputs.shape[1:])
        return [output[: len(inputs)] for output in self.stages[stage](padded)]


def _split_interval(start: Tensor | int, end: Tensor | int, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the bounds of `count` bins, as adaptive average pooling chooses them."""
    edges = torch.arange(count + 1, device=device) * (end - start)
    return start + edges[..., :-1] // count, start + (edges[..., 1:] + count - 1) // count


def _normalize_sums(sums: Tensor, heights: Tensor, widths: Tensor) -> Tensor:
    """Convert bin sums, [batch, height, width, 3], to network inputs."""
    means = sums.float().div_(heights[..., None, None]).div_(widths[..., None, :, None])
    return means.sub_(127.5).div_(128).permute(0, 3, 1, 2)


def _resample_image(integral: Tensor, height: int, width: int) -> Tensor:
    top, bottom = _split_interval(0, integral.shape[0] - 1, height, integral.device)
    left, right = _split_interval(0, integral.shape[1] - 1, width, integral.device)
    rows = integral.index_select(0, bottom).sub_(integral.index_select(0, top))
    return _normalize_sums((rows[:, right] - rows[:, left])[None], bottom - top, right - left)


def _resample_boxes(integral: Tensor, starts: Tensor, ends: Tensor, size: int) -> Tensor:
    (left, right), (top, bottom) = (
        _split_interval(starts[:, axis, None], ends[:, axis, None], size, integral.device) for axis in (0, 1)
    )

    def gather(rows: Tensor, columns: Tensor) -> Tensor:
        return integral[rows[:, :, None], columns[:, None]]

    sums = gather(bottom, right).sub_(gather(bottom, left)).sub_(gather(top, right)).add_(gather(top, left))
    return _normalize_sums(sums, bottom - top, right - left)
