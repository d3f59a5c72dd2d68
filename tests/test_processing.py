"""The member that corrects the stackers for benign processing."""

import shutil

import pytest
import torch

from detector import Detector
from detector.members.processing import ONSET_LOGIT, ProcessingSpec
from tests.samples import portrait
from train.data.copies import create_copy

RECIPE = """
extends = "TINY"
samples.copies = { denoised = 1 }
calibration.samples = { denoised = 0.5 }

[members.processing]
kind = "processing"
title = "Processing"
copies = ["denoised"]
backbone = "clip"
view = { span = 1.05, size = 56 }
blocks = [1]
pooled = [0]
stages = [{ samples = "copies", alphas = [0.01] }]
"""


@pytest.mark.parametrize(("logit", "expected"), [(ONSET_LOGIT - 3, 0), (ONSET_LOGIT, 0), (ONSET_LOGIT + 5, -5)])
def test_the_absence_of_processing_is_no_evidence(detector, logit, expected):
    spec = ProcessingSpec(kind="processing", title="", backbone="clip", view={}, copies=["recoded"], pooled=[])
    member = spec.build(detector.manifest.backbones)
    torch.nn.init.constant_(member.bias, logit)
    features = {"cls": torch.rand(1, 24, detector.manifest.backbones["clip"].width)}
    assert member(features).logit.item() == expected


def test_it_learns_the_copies_joins_every_stacker_and_has_no_score(tiny, tmp_path):
    (tmp_path / "recipe.toml").write_text(RECIPE.replace("TINY", tiny.recipe.as_posix()))
    bundle = shutil.copytree(tiny.bundle, tmp_path / "bundle")
    arguments = ("--recipe", tmp_path / "recipe.toml", "--data", tiny.data, "--out", bundle, "--only", "processing")
    assert tiny.run("wavie", *arguments) == 0
    detector = Detector.load(bundle)
    assert all("processing" in one.combination.weights for one in detector.calibration.modes["full"].stackers.values())
    analyses = [detector.analyze_with_maps(portrait(seed=900 + seed, fake=seed % 2)) for seed in range(6)]
    assert all("processing" not in one.result["faces"][0]["scores"] | one.maps[0] for one in analyses)
    crops = [one.crops[0] for one in analyses]
    copies = [create_copy(crop, "denoised", str(index)) for index, crop in enumerate(crops)]
    plain, processed = (
        sum(one.logits["processing"] for one in detector.predictor.predict(batch, ["processing"]))
        for batch in (crops, copies)
    )
    assert processed < plain - 6
