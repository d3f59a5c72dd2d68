"""Which backbone passes run: for crowds, for clips, and in mode `fast` with a backbone of its own."""

import shutil
from collections import Counter

import pytest

from detector import Detector
from detector.explain import resharing
from detector.overlay import annotated
from detector.reporting.cards import render_result_card
from detector.video.sampling import SCENE_COUNT
from tests.samples import COFFEE, portrait, side_by_side, write_clip, write_tiny_clip

SMALL_MEMBER = """
extends = "TINY"
backbones.small = { kind = "clip", repo = "SMALL" }
members.wavie.fast = false
members.wavie.clips = true

[members.quick]
kind = "probe"
title = "Quick"
backbone = "small"
view = { span = 1.05, size = 56 }
blocks = [1]
pooled = [0]
full = false
fast = true
faceless = true
stages = [{}]
"""


@pytest.fixture
def pass_counts(detector, monkeypatch):
    """Counts the images that each adapted member's backbone encodes."""
    counts, run_backbone = Counter(), detector.predictor.run_backbone

    def count_pass(forward_pass, names, pixels, traced):
        counts[forward_pass.adapted_member] += len(pixels)
        return run_backbone(forward_pass, names, pixels, traced)

    monkeypatch.setattr(detector.predictor, "run_backbone", count_pass)
    return counts


@pytest.mark.parametrize(("sides", "scene_count"), [([112] * 4, 1), ([300, 112, 112], 2), ([112] * 2, 3)])
def test_a_crowd_s_scene_is_encoded_once(detector, pass_counts, sides, scene_count):
    result = detector.analyze(side_by_side(*(portrait(seed=seed, side=side) for seed, side in enumerate(sides))))
    assert len(result["faces"]) == pass_counts["local"] == len(sides) and pass_counts["global"] == scene_count
    assert all(list(face["scores"]) == [*detector.manifest.scoring_models, "ensemble"] for face in result["faces"])


def test_a_crowd_has_maps_only_of_the_members_that_saw_each_face(detector, monkeypatch):
    analysis = detector.analyze_with_maps(side_by_side(*(portrait(seed=seed, fake=seed == 1) for seed in range(3))))
    assert all(set(maps) == {"wavie", "texture", "scene", "local"} for maps in analysis.maps)
    assert all(name in maps for name, maps in zip(analysis.top_contributors, analysis.maps, strict=True))
    card = render_result_card(analysis, detector.manifest)
    assert 'value="local"' in card and 'value="global"' not in card
    assert annotated(analysis, "global").size == analysis.photo.size
    monkeypatch.setattr(resharing, "TRANSFORMS", {"Unchanged": lambda image: image})
    assert resharing.reshare(detector.predictor, analysis, 1)[0].score == analysis.result["faces"][1]["score"]


def test_a_clip_s_scene_is_encoded_on_a_few_frames(detector, pass_counts, tmp_path, monkeypatch):
    members = dict(detector.manifest.members)
    for name in ("wavie", "global"):
        monkeypatch.setitem(detector.manifest.members, name, members[name].model_copy(update={"clips": True}))
    (person,) = detector.analyze(write_clip(tmp_path / "a.mp4", [portrait(side=128)] * 20))["faces"]
    assert pass_counts["global"] == SCENE_COUNT < len(person["timeline"]) and "global" in person["scores"]


def test_mode_fast_loads_only_its_own_backbone(tiny, tmp_path):
    write_tiny_clip(tmp_path / "small")
    recipe = SMALL_MEMBER.replace("TINY", tiny.recipe.as_posix()).replace("SMALL", (tmp_path / "small").as_posix())
    (tmp_path / "recipe.toml").write_text(recipe)
    bundle = shutil.copytree(tiny.bundle, tmp_path / "bundle")
    arguments = ("--recipe", tmp_path / "recipe.toml", "--data", tiny.data, "--out", bundle, "--only", "wavie", "quick")
    assert tiny.run("wavie", *arguments) == 0
    detector, photos = Detector.load(bundle, mode="fast"), [portrait(seed=900, fake=fake) for fake in (False, True)]
    clip = write_clip(tmp_path / "a.mp4", [portrait(seed=900, fake=True, side=128)] * 10)
    results = [detector.analyze(source, "fast") for source in (*photos, clip)]
    assert [result["verdict"] == "likely_fake" for result in results] == [False, True, True]
    assert all(list(result["faces"][0]["scores"]) == ["quick"] for result in results)
    assert {name for name, _ in detector.predictor.registry._loaded} == {"small"}
    assert "quick" not in detector.analyze(photos[0])["faces"][0]["scores"]
    assert list(detector.analyze(COFFEE, "fast")["picture_scores"]) == ["quick"]
    assert "quick" not in detector.analyze(COFFEE)["picture_scores"]
