"""The papers' inference as written, on the bundle's backbones: float32, eager, one model after another."""

from pathlib import Path

import open_clip
import torch
from facenet_pytorch.models.utils.detect_face import detect_face
from PIL import Image
from pytorch_grad_cam import ScoreCAM
from pytorch_grad_cam.utils.model_targets import BinaryClassifierOutputTarget
from torch import Tensor, nn

from detector.backbones.base import BackboneSpec, Features, to_pixels
from detector.backbones.devices import get_default_device
from detector.bundle.loading import Bundle
from detector.faces.mtcnn import PYRAMID_FACTOR, STAGE_THRESHOLDS, Mtcnn
from detector.inference.saliency import to_grid
from train.fit.model import TrainableMember

SMALLEST_FACE = 20  # MTCNN's default.


def normalize_image(image: Image.Image, size: int, spec: BackboneSpec) -> Tensor:
    mean, std = torch.tensor([spec.mean, spec.std])[..., None, None]
    return (to_pixels([image.resize((size, size))]) - mean) / std


class Reference(nn.Module):
    def __init__(self, bundle: Bundle) -> None:
        super().__init__()
        self.manifest, self.device = bundle.manifest, get_default_device()
        self.spec, registry = bundle.manifest.backbones["clip"], bundle.create_registry(self.device)
        self.clip = open_clip.create_model("ViT-L-14-quickgelu", str(self.spec.get_file(self.spec.weights_file))).visual
        self.members = nn.ModuleDict(
            {name: bundle.load_member(name) for name in ("wavie", *self.manifest.vote_weights)}
        )
        self.streams = nn.ModuleDict()
        for name in self.manifest.vote_weights:  # With unmerged peft adapters, as the authors run them.
            stream = TrainableMember(self.manifest.members[name], registry)
            stream.load_weights(bundle.get_part(name))
            self.streams[name] = stream.backbone.model
        self.mtcnn = Mtcnn()
        self.tokens: list[Tensor] = []
        for block in self.clip.transformer.resblocks:
            block.ln_2.register_forward_hook(lambda _, __, output: self.tokens.append(output[:, 0].clone()))
        self.clip.ln_post.register_forward_hook(lambda _, __, output: self.tokens.append(output[:, 0].clone()))
        self.to(self.device).eval()

    def compute_features(self, pixels: Tensor) -> Features:
        self.tokens.clear()
        self.clip(pixels.to(self.device))
        return {"cls": torch.stack(self.tokens[:-1], 1), "final": self.tokens[-1]}

    def forward(self, pixels: Tensor) -> Tensor:
        return self.members["wavie"](self.compute_features(pixels)).logit

    def analyze(self, path: Path) -> list[float]:
        photo = Image.open(path).convert("RGB")
        detected, _ = detect_face(
            photo, SMALLEST_FACE, *self.mtcnn.stages, STAGE_THRESHOLDS, PYRAMID_FACTOR, self.device
        )
        boxes = detected[0][:, :4].astype(int).tolist()
        face = photo.crop(max(boxes, key=lambda box: (box[2] - box[0]) * (box[3] - box[1])))
        clip_pixels = normalize_image(face, self.spec.image_size, self.spec)
        logits = [float(self(clip_pixels))]
        for name, stream in self.streams.items():
            pixels = normalize_image(face, 224 if name == "fusion" else 252, self.manifest.backbones["dino"])
            own = {"final": stream(pixels.to(self.device)).pooler_output}
            partner = [self.compute_features(clip_pixels)] if name == "fusion" else []
            logits.append(float(self.members[name](own, *partner).logit))
        return logits

    def compute_score_cam(self, pixels: Tensor) -> Tensor:
        """Every channel: 1,025 passes."""
        layer = self.clip.transformer.resblocks[-1].ln_1
        with ScoreCAM(self, [layer], lambda tokens: to_grid(tokens[:, 1:].mT)) as cam:
            return torch.from_numpy(cam(pixels, [BinaryClassifierOutputTarget(1)])[0])
