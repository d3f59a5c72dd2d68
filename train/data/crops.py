"""The offline stage: detects and crops faces, and synthesizes swaps and copies, once for each sample."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import load_file, save

from detector.backbones.base import Source
from detector.core.atomic import write_atomically
from detector.errors import PhotoError
from detector.faces.cropping import CropConfig, FaceCrop, crop_face
from detector.faces.detection import FACE_DETECTOR_VERSION
from detector.faces.geometry import MIN_SAME_FACE_IOU, Face, compute_iou
from detector.media.labelled import Example
from detector.media.photo import compute_pixel_digest
from detector.pipeline import crop_picture
from train.data.augmentations import augment_sample
from train.data.cache import CachedFaceDetector, KeyValueCache
from train.data.copies import create_copy
from train.data.hashing import compute_key
from train.data.parallel import get_process_state, map_distributed
from train.data.samples import Sample
from train.data.swaps import AUTOENCODER, SwapSynthesizer

log = logging.getLogger(__name__)

RENDERING_VERSION = 3  # Increment when cropping, augmentation, swap synthesis or degradation changes any pixels.


def read_crop(path: Path) -> FaceCrop:
    arrays = load_file(path)
    image = Image.fromarray(arrays["pixels"])
    return FaceCrop(image, tuple(arrays["face"].tolist()), (0, 0, *image.size))


class CropStore:
    def __init__(self, directory: Path, crop_config: CropConfig, autoencoder: Source = AUTOENCODER) -> None:
        self.directory, self.crop_config, self.values = directory, crop_config, KeyValueCache(directory)
        self.face_detector = CachedFaceDetector(self.values)
        self._synthesizer = SwapSynthesizer(autoencoder, get_process_state().device)
        self._file_hashes: dict[Path, str] = {}

    def hash_file(self, example: Example) -> str:
        """Return the file's SHA-256, or "" if it cannot be opened."""
        if example.path not in self._file_hashes:
            try:
                with example.path.open("rb") as file:
                    self._file_hashes[example.path] = hashlib.file_digest(file, "sha256").hexdigest()
            except OSError:
                return ""
        return self._file_hashes[example.path]

    def hash_pixels(self, example: Example) -> str:
        """Return the digest by which the feedback store identifies the picture, or "" if it cannot be decoded."""
        try:
            key = compute_key("pixels", self.hash_file(example), RENDERING_VERSION)
            return self.values.get_or_compute(key, lambda: compute_pixel_digest(example.read_photo()))
        except PhotoError:
            return ""

    def get_sample_key(self, sample: Sample) -> str:
        """Return a key of everything that determines the sample's pixels."""
        example, versions = sample.example, (FACE_DETECTOR_VERSION, RENDERING_VERSION)
        forgery = sample.forgery and (sample.forgery, sample.forgery == "redrawn" and self._synthesizer.source)
        seeded = (sample.augmentation or sample.copy) and (sample.augmentation, sample.copy, example.group)
        region = sample.is_whole_picture or example.box
        return compute_key(self.hash_file(example), region, self.crop_config, forgery, seeded or None, versions)

    def detect_faces(self, example: Example, photo: Image.Image) -> list[Face]:
        """Return the labelled face, then the others."""
        faces = self.face_detector.detect_faces(photo, False)
        if not example.box:
            return faces
        labelled = self.face_detector.detect_face_at(photo, example.box)
        return [labelled, *(face for face in faces if compute_iou(face.box, labelled.box) < MIN_SAME_FACE_IOU)]

    def resolve_samples(
        self, samples: Sequence[Sample], whole_pictures: bool = False, report: bool = True
    ) -> list[Sample]:
        """Drop the samples that cannot be loaded, and with `report` log them.

        With `whole_pictures`, a real or generated picture that has no face or several gets a whole-picture sample.
        """
        examples = list(dict.fromkeys(sample.example for sample in samples))
        counts = dict(zip(examples, map_distributed(self._count_faces, examples, "Detecting faces"), strict=True))
        resolved = []
        for sample in samples:
            if isinstance(count := counts[sample.example], int):
                resolved += [sample] * (count > 0)
                if whole_pictures and count != 1 and sample.is_target_type("generated"):
                    resolved.append(replace(sample, is_whole_picture=True))
        if report and get_process_state().is_main_process:
            used = {sample.example for sample in resolved}
            for example in (example for example in examples if example not in used):
                log.warning("Skipped %s: %s", example.path, counts[example] or "No face was found.")
        return resolved

    def filter_examples(self, examples: Sequence[Example]) -> list[Example]:
        """Return the examples with a readable face."""
        return [sample.example for sample in self.resolve_samples([*map(Sample, examples)])]

    def _count_faces(self, example: Example) -> int | str:
        """Return the count, or else the reason why the file cannot be read."""
        try:
            key = self.get_sample_key(Sample(example))
            return self.values.get_or_compute(key, lambda: len(self.detect_faces(example, example.read_photo())))
        except PhotoError as error:
            return str(error)

    def write_crops(self, samples: Sequence[Sample]) -> list[Path]:
        """Return the file of each sample's crop before augmentation, creating those that are missing."""
        bases = [replace(sample, augmentation=None) for sample in samples]
        unique = list(dict.fromkeys(bases))
        paths = dict(zip(unique, map_distributed(self._write_crop, unique, "Cropping"), strict=True))
        return [paths[base] for base in bases]

    def load_sample(self, sample: Sample) -> FaceCrop:
        return augment_sample(read_crop(self._write_crop(replace(sample, augmentation=None))), sample)

    def _write_crop(self, sample: Sample) -> Path:
        key = self.get_sample_key(sample)
        if not (path := self.directory / "crops" / key[:2] / f"{key}.safetensors").exists():
            crop = self._create_crop(sample, key)
            # Uncompressed, because decoding would take most of a loader worker's time.
            write_atomically(path, save({"pixels": np.asarray(crop.image), "face": np.array(crop.face, float)}))
        return path

    def _create_crop(self, sample: Sample, key: str) -> FaceCrop:
        if sample.copy:
            return create_copy(self.load_sample(replace(sample, copy=None)), sample.copy, sample.example.group)
        if sample.forgery:
            crop, rng = self.load_sample(replace(sample, forgery=None)), np.random.default_rng(int(key, 16))
            return replace(crop, image=self._synthesizer.synthesize_fake(crop, sample.forgery, rng))
        photo = sample.example.read_photo()
        if sample.is_whole_picture:
            return crop_picture(photo, self.crop_config)
        face, *others = self.detect_faces(sample.example, photo)
        return crop_face(photo, face, self.crop_config, others)
