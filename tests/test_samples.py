"""Training samples: degradations, augmentation and synthetic swaps."""

import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader

from detector.backbones.base import Source
from detector.bundle.loading import Bundle
from detector.faces.cropping import CropConfig, FaceCrop, InputConfig
from detector.media.edits import to_array
from detector.media.labelled import Example
from tests.samples import GRACE, portrait
from train.__main__ import main
from train.data import degradations
from train.data.augmentations import TRANSFORMS, augment_crop
from train.data.crops import CropStore
from train.data.datasets import ImageDataset, ItemKey
from train.data.samples import Sample, SampleRecipe, plan_samples
from train.data.swaps import SwapSynthesizer
from train.fit.sampling import compute_balanced_weights, draw_sample_order

CROP = FaceCrop(Image.open(GRACE).resize((200, 200), box=(0, 0, 512, 512)), (66, 42, 140, 130), (0, 0, 512, 512))


@pytest.fixture(scope="module")
def autoencoder(tmp_path_factory):
    directory = tmp_path_factory.mktemp("vae")
    torch.manual_seed(0)
    AutoencoderKL(block_out_channels=(4,), norm_num_groups=2, mid_block_add_attention=False).save_pretrained(directory)
    return Source(kind="vae", repo=str(directory))


@given(st.integers(0, 10**6), st.none() | st.floats(0.01, 1), st.integers(8, 60), st.integers(8, 60))
def test_degradations_are_seeded_and_keep_the_size(seed, severity, width, height):
    image = portrait().resize((width, height))
    first, second = (degradations.degrade(image, np.random.default_rng(seed), severity, image) for _ in range(2))
    assert first == second and (first.size, first.mode) == (image.size, "RGB")


def test_all_18_operations_change_the_picture():
    pixels = to_array(portrait())
    changed = [operation(pixels, 0.8, np.random.default_rng(1)) for operation in degradations.OPERATIONS]
    changed.append(degradations.add_distractor(pixels, np.random.default_rng(1), None))
    assert len(changed) == 18 and all(np.abs(one - pixels).mean() > 0.05 for one in changed)


def test_contact_sheet(tmp_path):
    assert main(["degradations", str(GRACE), "--out", str(tmp_path / "sheet.png")]) == 0
    assert Image.open(tmp_path / "sheet.png").size == (1536, 1370)


def test_sampling_balances_classes_and_pairs_fakes_with_originals():
    samples = [Sample(Example(Path(), label, "s", "swap", f"g{group}")) for group in range(20) for label in (0, 1)]
    order = draw_sample_order(samples, compute_balanced_weights(samples, 0.3), 40, seed=0)
    assert sorted(order) == list(range(40)) and all(
        a // 2 == b // 2 for a, b in zip(order[::2], order[1::2], strict=True)
    )
    samples += [Sample(Example(Path(), 0, "t", "photo", f"p{number}")) for number in range(100)]
    counts = Counter(
        samples[row].label for row in draw_sample_order(samples, compute_balanced_weights(samples, 0.3), 4000, seed=0)
    )
    assert counts[1] == pytest.approx(2000, rel=0.05)


@given(st.integers(0, 10**6))
def test_a_fake_and_its_original_get_the_same_augmentation(seed):
    other = FaceCrop(CROP.image.rotate(180), CROP.face, CROP.region)
    first, again, pair = (augment_crop(crop, np.random.default_rng(seed), TRANSFORMS) for crop in (CROP, CROP, other))
    assert first == again and (first.face, first.image.size) == (pair.face, pair.image.size)
    assert first.extract_input(InputConfig(size=32)).mode == "RGB"


def test_both_classes_get_the_same_share_of_augmentation_and_only_reals_get_synthetic_swaps():
    examples = [Example(Path(), n % 2, "s", ("photo", "generated")[n % 2], f"g{n}") for n in range(2000)]
    samples = plan_samples(examples, SampleRecipe(rates={"s": 0.5}, varied=0.4, swaps={"other": 0.5}))
    counts = Counter((sample.example.label, bool(sample.augmentation), bool(sample.forgery)) for sample in samples)
    expected = {(label, varied, False): 200 if varied else 300 for label in (0, 1) for varied in (False, True)}
    assert counts == pytest.approx(expected | {(0, True, True): 100, (0, False, True): 150}, abs=40)
    assert {sample.source for sample in samples if sample.label and sample.is_target_type("generated")} == {"s"}
    assert all(sample.forgery for sample in samples if sample.label and sample.is_target_type("swap"))


@pytest.mark.parametrize("forgery", ["redrawn", "blended"])
@pytest.mark.parametrize("seed", range(4))
def test_a_swap_changes_the_face_and_nothing_else(autoencoder, forgery, seed):
    forged = SwapSynthesizer(autoencoder, torch.device("cpu")).synthesize_fake(
        CROP, forgery, np.random.default_rng(seed)
    )
    change = np.abs(to_array(forged) - to_array(CROP.image)).mean(2)
    assert change[70:105, 85:120].mean() > 1
    change[24:148, 41:165] = 0
    assert not change.any()


def test_members_learn_swaps_from_real_faces_alone(tiny, autoencoder, tmp_path):
    changes = ["samples.some.swaps.other=1", f'autoencoder={{kind="vae",repo="{Path(autoencoder.repo).as_posix()}"}}']
    options = [part for change in changes for part in ("--set", change)]
    crop_count = len(list(tiny.cache.rglob("crops/*/*")))
    assert tiny.run("wavie", "--only", "wavie", "--data", tiny.data, "--out", tmp_path, *options) == 0
    assert len(list(tiny.cache.rglob("crops/*/*"))) >= crop_count + 16
    assert Bundle.open(tmp_path).manifest.checksums["wavie"] != Bundle.open(tiny.bundle).manifest.checksums["wavie"]


def test_the_swap_command_keeps_the_photo_s_size(tmp_path):
    assert main(["swap", str(GRACE), "--forgery", "blended", "--out", str(tmp_path / "swap.png")]) == 0
    forged, photo = Image.open(tmp_path / "swap.png"), Image.open(GRACE)
    assert forged.size == photo.size and 0.05 < (to_array(forged) != to_array(photo)).mean() < 0.3


@given(st.integers(0, 10**6), st.integers(20, 200))
def test_every_transform_accepts_any_crop_size(seed, side):
    crop = FaceCrop(CROP.image.resize((side, side)), tuple(edge * side / 200 for edge in CROP.face), CROP.region)
    augmented = augment_crop(crop, np.random.default_rng(seed), tuple((1, transform) for _, transform in TRANSFORMS))
    assert augmented.extract_input(InputConfig(size=32)).size == (32, 32)


def test_resampling_augments_every_sample_and_is_the_same_in_a_worker(tmp_path):
    samples = [Sample(Example(GRACE, 0, "s", "photo", f"g{number}")) for number in range(6)]
    paths = CropStore(tmp_path, CropConfig()).write_crops(samples)
    dataset = ImageDataset(samples, paths, InputConfig(size=32), SampleRecipe(varied=0.35))
    keys = [[ItemKey(row, seed) for seed in range(16)] for row in range(len(samples))]
    batches = list(DataLoader(dataset, batch_sampler=keys))
    assert all(len(batch.unique(dim=0)) > 2 for batch in batches)
    loader = DataLoader(
        pickle.loads(pickle.dumps(dataset)), batch_sampler=keys, num_workers=1, multiprocessing_context="fork"
    )
    assert all(map(torch.equal, loader, batches))


def test_a_source_s_samples_are_capped():
    examples = [
        Example(Path(), 0, "large" if number >= 20 else "small", "photo", f"g{number}") for number in range(2000)
    ]
    counts = Counter(sample.source for sample in plan_samples(examples, SampleRecipe(max_per_source={"photo": 100})))
    assert counts == {"small": 20, "large": pytest.approx(100, abs=25)}


def test_both_samples_of_a_pair_get_the_same_heavy_processing(tmp_path):
    recipe = SampleRecipe(swaps={"other": 1}, redrawn=0, processed=1)
    crops, samples = CropStore(tmp_path, CropConfig()), plan_samples([Example(GRACE, 0, "s", "photo", "g")], recipe)
    real, _, processed_real, processed_fake = (to_array(crops.load_sample(sample).image) for sample in samples)
    assert [(sample.label, sample.copy) for sample in samples[2:]] == [(0, "processed"), (1, "processed")]
    assert np.abs(processed_real - real).mean() > 1 and np.array_equal(processed_real[:8], processed_fake[:8])
