"""The shipped bundle on the real backbones. The first run downloads them."""

import csv

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from detector import Detector
from detector.backbones.registry import BackboneRegistry
from detector.core.settings import ASSETS
from detector.inference.predictor import Predictor
from detector.media.edits import to_greyscale
from detector.media.photo import encode_image
from detector.reporting.render import render
from tests.samples import COFFEE, EILEEN, FAKE, GRACE, side_by_side, write_clip
from train.evaluation.conditions import simulate_phone

LOGIT_PAIRS = {  # By member: of EILEEN, and of FAKE.
    "wavie": (-5.02, 7.12),
    "texture": (-2.57, 0.4),
    "swap": (-2.25, 5.14),
    "video": (-3.9, 0.35),
    "portrait": (-1.61, -2.54),
    "scene": (-2.39, -1.81),
    "picture": (-1.99, -1.13),
    "local": (1.22, -3.67),
    "global": (-2.51, -3.67),
    "fusion": (-3.52, 3.43),
    "fastswap": (-2.02, 3.41),
    "fastvideo": (-3.59, -1.1),
    "fastportrait": (-3.55, -4.07),
    "fastscene": (-3.18, -3.95),
}
KNOWN_LOGITS = {
    photo: {name: pair[index] for name, pair in LOGIT_PAIRS.items()} for index, photo in enumerate((EILEEN, FAKE))
}


@pytest.fixture(scope="module")
def shipped():
    return Detector.load(device="cpu")


def predict_logits(detector, predictor, photo):
    crops = detector.analyze_with_maps(photo, maps=False).crops
    return predictor.predict(crops, list(detector.manifest.scoring_models))[0].logits


def test_the_bundle_is_small_measured_and_states_its_terms(shipped):
    sizes = [path.stat().st_size for path in (ASSETS / "bundle").iterdir()]
    assert sum(sizes) < 40e6 and max(sizes) < 10e6
    assert set(shipped.manifest.figures["full"]) >= {"hard/test", "scenes/test", "faces/unseen", "faces/audit"}
    card = (ASSETS / "bundle" / "README.md").read_text(encoding="utf-8")
    assert "non-commercial" in card and shipped.manifest.version in card
    assert all(repository in card for repository in shipped.manifest.repositories)
    with (ASSETS.parent / "train" / "manifests" / "hard.csv").open(encoding="utf-8") as file:
        splits = {row["split"] for row in csv.DictReader(file) if row["repository"] in shipped.manifest.repositories}
    assert splits == {"train", "validation"}


def test_known_answers_in_int8_and_in_float(shipped):
    for mode in ("full", "fast"):
        results = [shipped.analyze(photo, mode) for photo in (EILEEN, GRACE, FAKE, COFFEE)]
        assert [result["verdict"] for result in results[1:]] == ["likely_real", "likely_fake", "no_face"]
        assert results[0]["verdict"] == "likely_real" or (mode, results[0]["leaning"]) == ("fast", "real")
        assert results[2]["finding"] == "swap"
    in_float = Predictor(
        shipped.predictor.bundle, registry=BackboneRegistry(shipped.manifest.backbones, {}, torch.device("cpu"))
    )
    for photo, known in KNOWN_LOGITS.items():
        assert predict_logits(shipped, shipped.predictor, photo) == pytest.approx(known, rel=0.15, abs=0.8)
        assert predict_logits(shipped, in_float, photo) == pytest.approx(known, abs=0.3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="It needs a GPU.")
def test_cuda_gives_the_known_answers_and_the_cpus_maps(shipped):
    on_gpu = Detector.load(device="cuda")
    for photo, known in KNOWN_LOGITS.items():
        assert predict_logits(on_gpu, on_gpu.predictor, photo) == pytest.approx(known, abs=0.3)
    on_cuda, on_cpu = on_gpu.analyze_with_maps(FAKE), shipped.analyze_with_maps(FAKE)
    assert on_cuda.result["verdict"] == on_cpu.result["verdict"]
    for member, saliency in on_cpu.maps[0].items():
        assert np.corrcoef(saliency.grid.ravel(), on_cuda.maps[0][member].grid.ravel())[0, 1] > 0.8


def test_tilt_keeps_the_verdict(shipped):
    tilted = (Image.open(photo).rotate(45, Image.Resampling.BICUBIC, expand=True) for photo in (GRACE, FAKE))
    assert [shipped.analyze(photo)["verdict"] for photo in tilted] == ["likely_real", "likely_fake"]


def test_greyscale_keeps_the_side_of_the_score(shipped):
    real, fake = (shipped.analyze(to_greyscale(Image.open(photo))) for photo in (GRACE, FAKE))
    assert real["score"] < 0.5 and fake["verdict"] == "likely_fake"


def test_a_drawing_is_said_to_be_one(shipped):
    result = shipped.analyze(Image.fromarray(cv2.stylization(np.asarray(Image.open(EILEEN)))))
    assert result["verdict"] == "uncertain" and "not a photograph" in result["notes"][0]


CODEC_SENSITIVITY = pytest.mark.xfail(reason="A known failure of this bundle: the score rises by 0.18 as AVIF.")


@pytest.mark.parametrize("form", ["GIF", "AVIF"])
def test_a_real_photo_is_not_called_fake_in_a_lossy_format(shipped, form):
    assert shipped.analyze(encode_image(Image.open(EILEEN), form))["score"] < 0.5


@pytest.mark.parametrize("form", ["JPEG", "TIFF", "WEBP", "GIF", pytest.param("AVIF", marks=CODEC_SENSITIVITY)])
def test_the_file_form_barely_moves_the_score(shipped, form):
    photo = Image.open(EILEEN)
    assert shipped.analyze(encode_image(photo, form))["score"] == pytest.approx(
        shipped.analyze(photo)["score"], abs=0.15
    )


@pytest.mark.parametrize("photo", [EILEEN, GRACE])
def test_a_phone_s_processing_does_not_make_a_real_photo_fake(shipped, photo):
    processed = simulate_phone(Image.open(photo), None)
    assert all(shipped.analyze(processed, mode)["verdict"] != "likely_fake" for mode in ("full", "fast"))


def test_a_phone_s_processing_does_not_clear_a_swap(shipped):
    assert shipped.analyze(simulate_phone(Image.open(FAKE), None))["score"] > 0.5


def test_a_swapped_fifth_of_a_clip_is_detected_and_the_real_clip_is_not(shipped, tmp_path):
    real, fake = (Image.open(photo).crop((0, 0, 512, 560)) for photo in (GRACE, FAKE))
    clean, spliced = (
        shipped.analyze(write_clip(tmp_path / "a.mp4", [real] * 20 + [middle] * 10 + [real] * 20))
        for middle in (real, fake)
    )
    assert (clean["verdict"], spliced["verdict"], len(spliced["faces"])) == ("likely_real", "likely_fake", 1)
    assert all((entry["score"] > 0.5) == (4 <= entry["time"] < 6) for entry in spliced["faces"][0]["timeline"])


def test_a_large_photo_gets_its_crop_s_verdict(shipped):
    scene = side_by_side(Image.open(GRACE).resize((2560, 3000)), Image.open(COFFEE).resize((1500, 1000)))
    assert shipped.analyze(scene)["verdict"] == shipped.analyze(GRACE)["verdict"]


def test_the_page_claims_no_rate_for_more_than_were_tested(shipped):
    about = render("about", manifest=shipped.manifest)
    assert "Of 60 fakes" in about and "Of 100 fakes" in about and "Of 180" not in about
