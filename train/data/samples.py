"""Plans the training samples of each picture: the original, augmented copies and synthetic swaps."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal, get_args

from pydantic import Field

from detector.core.results import ForgeryType
from detector.core.spec import Spec
from detector.media.labelled import Example
from train.data.hashing import hash_to_unit_interval
from train.data.swaps import Forgery

Probability = Annotated[float, Field(ge=0, le=1)]
Copy = Literal["recoded", "processed", "denoised"]  # A benign transform that is too slow to apply while loading.
FORGERY_TYPES: dict[str, ForgeryType] = {"swap": "swap", "edit": "swap", "video": "video", "generated": "generated"}


class SampleRecipe(Spec):
    """Each table is looked up by a picture's source, then by its kind, then under `other`."""

    rates: dict[str, Annotated[float, Field(ge=0)]] = {}  # Mean samples per picture; 1 if not listed.
    max_per_source: dict[str, Annotated[float, Field(ge=0)]] = {}  # Lowers a source's rate to give this many samples.
    augment_probability: Probability = Field(0, alias="varied")  # For a picture's first sample. It is 1 for others.
    restyle: bool = True  # Augmented samples go through `augment_crop`.
    degrade: Probability = 0  # That an augmented sample goes through the ensemble paper's degradations.
    swaps: dict[str, Probability] = {}  # That a real sample gets a synthetic swap as a pair.
    redrawn: Probability = 0.5  # That a synthetic swap uses the autoencoder rather than self-blending.
    # That a picture and its synthetic swap each get an unaugmented copy with this transform:
    recoded: Probability = 0  # Lossy WebP, AVIF, H.264 or a GIF palette.
    processed: Probability = 0  # A night mode's bilateral filtering and sharpening.
    denoised: Probability = 0  # Non-local means denoising and sharpening.


@dataclass(frozen=True)
class Augmentation:
    """Every augmentation includes a random horizontal flip."""

    seed: int
    restyle: bool = False
    degrade_probability: float = 0


@dataclass(frozen=True)
class Sample:
    example: Example
    augmentation: Augmentation | None = None
    forgery: Forgery | None = None
    copy: Copy | None = None
    is_whole_picture: bool = False  # The picture's centre square rather than a face crop.

    @property
    def label(self) -> int:
        return 1 if self.forgery else self.example.label

    @property
    def source(self) -> str:
        return f"own {self.forgery} swaps" if self.forgery else self.example.source

    def is_target_type(self, forgery_type: ForgeryType) -> bool:
        """Real samples and fakes of unknown kind match every type."""
        own_type = "swap" if self.forgery else FORGERY_TYPES.get(self.example.kind, forgery_type)
        return not self.label or forgery_type in ("any", own_type)


def plan_samples(examples: Sequence[Example], recipe: SampleRecipe) -> list[Sample]:
    """Seed sampling by `example.group`, so paired samples are selected together. Raising a rate yields a superset."""
    samples, source_sizes = [], Counter(example.source for example in examples)
    for example in examples:
        rate = min(
            _get_rate(recipe.rates, example, 1),
            _get_rate(recipe.max_per_source, example, 1e9) / source_sizes[example.source],
        )
        for number in range(int(rate + 1 - 1e-9 - _hash_group(example, "rate"))):
            is_augmented = number or _hash_group(example, "augment") < recipe.augment_probability
            augmentation = Augmentation(number, recipe.restyle, recipe.degrade) if is_augmented else None
            samples.append(Sample(example, augmentation))
            if not example.label and _hash_group(example, "swap") < _get_rate(recipe.swaps, example, 0):
                forgery: Forgery = "redrawn" if _hash_group(example, "redrawn") < recipe.redrawn else "blended"
                samples.append(Sample(example, augmentation, forgery))
    copies = (
        replace(sample, augmentation=None, copy=copy)
        for copy in get_args(Copy)
        for sample in samples
        if _hash_group(sample.example, copy) < getattr(recipe, copy)
    )
    return [*samples, *dict.fromkeys(copies)]


def label_by_copy(sample: Sample, copies: Collection[str]) -> Sample:
    """Return `sample` with the label 1 if it is one of `copies`, and else 0."""
    return replace(sample, example=replace(sample.example, label=int(sample.copy in copies)))


def resample_augmentation(sample: Sample, recipe: SampleRecipe, seed: int) -> Sample:
    """Return `sample` with a new augmentation: a full one with `recipe.augment_probability`, else only the flip."""
    is_full = _hash_group(sample.example, f"augment {seed}") < recipe.augment_probability
    return replace(
        sample, augmentation=Augmentation(seed, recipe.restyle, recipe.degrade) if is_full else Augmentation(seed)
    )


def _get_rate(table: Mapping[str, float], example: Example, default: float) -> float:
    return table.get(example.source, table.get(example.kind, table.get("other", default)))


def _hash_group(example: Example, salt: str) -> float:
    return hash_to_unit_interval(f"{salt} {example.group}")
