import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from detector import Detector, members
from detector.backbones import int8
from detector.backbones.fast import FastBackbone
from detector.bundle.loading import Bundle
from detector.decision.vote import compute_vote
from detector.explain.scorecam import compute_score_cam
from detector.faces.cropping import InputConfig
from tests.samples import COFFEE, portrait, write_tiny_clip
from tests.serving import find_free_port
from train.bundles import update_bundle
from train.data.datasets import ItemKey
from train.fit import stages as training
from train.fit import trainer
from train.recipe import RECIPE_DIRECTORY, Schedule, read_recipe
from train.release.saving import save_bundle

TOY_ENTRY = """
[members.toy]
kind = "toy"
title = "Toy"
backbone = "clip"
view = { span = 2.0, size = 56 }
stages = [{ schedule = { steps = 40, rate = 0.01 } }]
"""


class RandomInputs:
    def __getitem__(self, key):
        return {"row": key.row, "input": np.random.default_rng(key.row).random(4, np.float32)}


def train_linear_model(checkpoint_path, interrupt_at=None, validation_losses=None):
    """Return the final weight, the first row that was loaded, and the weight at each validation."""
    torch.manual_seed(0)
    model, rows, validated = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(4, 1)), [], []

    def compute_loss(batch):
        if batch["row"][0] == interrupt_at:
            raise KeyboardInterrupt
        rows.append(batch["row"][0])
        return model(batch["input"]).float().square().mean()

    def validate():
        validated.append(model[1].weight.detach().clone())
        return validation_losses[len(validated) - 1]

    keys, schedule = [*map(ItemKey, range(48))], Schedule(steps=12, batch=4)
    run = (model, compute_loss, RandomInputs(), keys, validation_losses and validate, schedule, 0, checkpoint_path)
    trainer.train_model(trainer.TrainingRun(*run))
    return model[1].weight, rows[0], validated


def test_an_interrupted_run_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        train_linear_model(tmp_path / "interrupted-1", interrupt_at=20)
    (resumed, first_row, _), (whole, *_) = (
        train_linear_model(tmp_path / name) for name in ("interrupted-1", "whole-1")
    )
    assert first_row == 20 and torch.equal(resumed, whole)


def test_the_checkpoint_with_the_lowest_validation_loss_is_kept(tmp_path):
    weight, _, validated = train_linear_model(tmp_path / "run-1", validation_losses=[3, 1, 2, 4])
    assert [torch.equal(weight, one) for one in validated] == [False, True, False, False]


def test_a_lora_on_clip_trains_through_peft_then_serves_and_maps(tiny, tmp_path):
    changes = ["scene.lora={rank=2,alpha=4}", "scene.stages=[{fresh=true,schedule={steps=40,batch=8,rate=0.02}}]"]
    options = [part for change in changes for part in ("--set", change)]
    assert tiny.run("ensemble", "--only", "scene", "--data", tiny.data, "--out", tmp_path, *options) == 0
    adapter = Bundle.open(tmp_path).get_adapter("scene")
    assert all(adapter.weights[f"up.0_{target}.weight"].any() for target in adapter.spec.targets)  # Initially zero.
    curves = EventAccumulator(str(tmp_path / "logs" / "scene-1")).Reload()
    losses, validation_losses = ([event.value for event in curves.Scalars(tag)] for tag in ("loss", "validation_loss"))
    assert np.mean(losses[-5:]) < np.mean(losses[:5]) / 2 and validation_losses[-1] < validation_losses[0]

    detector = Detector.load(tmp_path)
    real, fake = (detector.analyze_with_maps(portrait(seed=900, fake=fake)) for fake in (False, True))
    assert real.result["score"] < 0.3 < 0.7 < fake.result["score"]
    for saliency in (fake.maps[0]["scene"], compute_score_cam(detector.predictor, fake.crops[0], "scene", 4)):
        assert np.ptp(saliency.grid) > 0
    (backbone,) = detector.predictor.registry._loaded.values()
    assert isinstance(backbone.blocks[0].linears["qkv"], int8.Int8Linear) == int8.is_supported()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("local.stages=[{schedule={steps=0}}]", "needs --start"),
        ("local.stages=[{head_only=true,schedule={steps=1}}]", "no stage"),
        ('local.lora.targets=["query"]', "must be among"),
        ("local.stages=[{}]", "needs a schedule"),
    ],
)
def test_a_recipe_that_would_leave_weights_untrained_is_refused(tiny, tmp_path, capsys, change, message):
    assert tiny.run("ensemble", "--data", tiny.data, "--out", tmp_path / "out", "--set", change) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_generated_picture_with_no_face_is_likely_fake_and_a_real_one_is_not_likely_real(tiny, tmp_path):
    def create_picture(seed, fake):
        pixels = np.asarray(Image.open(COFFEE).resize((64, 64)).rotate(seed)) * ((0.6, 1.3, 0.6) if fake else 1)
        return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))

    for seed in range(32):
        path = tmp_path / "data" / ("train", "validation")[seed // 16] / ("real", "fake")[seed % 2] / f"{seed}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        create_picture(seed, seed % 2).save(path)
    options = (
        "--set",
        "scene.faceless=true",
        "--set",
        "calibration.picture_false_alarms=0.4",
        "--out",
        tmp_path / "out",
    )
    assert tiny.run("wavie", "--only", "scene", "--data", tiny.data, tmp_path / "data", *options) == 0
    real, fake = (Detector.load(tmp_path / "out").analyze(create_picture(9.5, fake)) for fake in (False, True))
    assert (real["verdict"], real["score"]) == ("no_face", None)
    assert (fake["verdict"], fake["finding"], fake["faces"]) == ("likely_fake", "generated", []) and fake[
        "score"
    ] > 0.75


def test_training_again_uses_the_cache_and_names_bad_pictures(tiny, tmp_path, monkeypatch, caplog):
    data, out = shutil.copytree(tiny.data, tmp_path / "data"), shutil.copytree(tiny.bundle, tmp_path / "out")
    (data / "train" / "real" / "broken.png").write_bytes(b"no")
    monkeypatch.setattr(FastBackbone, "forward", lambda *_: pytest.fail("a face was extracted again"))
    assert tiny.run("calibrate", "--data", tiny.data, "--out", out) == 0
    assert Bundle.open(out).manifest.version == Bundle.open(tiny.bundle).manifest.version
    monkeypatch.undo()
    assert tiny.run("wavie", "--data", data, "--out", out, "--set", "wavie.wavelet=false") == 0
    assert "broken.png" in caplog.text and Bundle.open(out).manifest.members["wavie"].wavelet is False


def test_training_from_a_hub_dataset(tiny, hub, tmp_path):
    files = {path.relative_to(tiny.data).as_posix(): path.read_bytes() for path in tiny.data.rglob("*.png")}
    hub.add("datasets/us/faces", private=False).commit(files)
    assert tiny.run("wavie", "--data", "us/faces", "--out", tmp_path / "out") == 0
    assert Detector.load(tmp_path / "out").analyze(portrait(seed=900, fake=True))["score"] > 0.5


def test_two_processes_match_one(tiny, tmp_path):
    launch = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    launch += ["--main_process_ip", "127.0.0.1", "--main_process_port", str(find_free_port())]
    # The thread count changes rounding, which training amplifies. At one count, the weights agree to the bit.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}

    def train_in(name, launcher):
        directory = tmp_path / name
        position = ("--data", tiny.data, "--cache", directory / "cache", "--out", directory)
        for command, *more in (("wavie",), ("ensemble",), ("evaluate", "--model", directory, "--studies", "recovery")):
            arguments = [sys.executable, *launcher, "-m", "train", *tiny.arguments(command, *position, *more)]
            subprocess.run(arguments, env=environment, check=True, timeout=300)

    with ThreadPoolExecutor() as pool:
        list(pool.map(train_in, ("one", "two"), ([], launch)))
    one, two = (Bundle.open(tmp_path / name).manifest for name in ("one", "two"))
    assert one.checksums == two.checksums
    assert one.calibration.modes["full"].fake_above == pytest.approx(two.calibration.modes["full"].fake_above, abs=0.01)
    first, second = ((tmp_path / name / "report.md").read_text() for name in ("one", "two"))
    assert first.replace(one.version, two.version) == second


def test_the_manual_s_toy_member_trains_calibrates_serves_and_maps(tiny, tmp_path, monkeypatch):
    manual = (Path(__file__).parent.parent / "docs" / "members.md").read_text(encoding="utf-8")
    (tmp_path / "toy.py").write_text(manual.split("```python")[1].split("```")[0])
    monkeypatch.setattr(members, "__path__", [*members.__path__, str(tmp_path)])
    (tmp_path / "toy.toml").write_text(tiny.recipe.read_text() + TOY_ENTRY)
    out = shutil.copytree(tiny.bundle, tmp_path / "out")
    assert tiny.run("wavie", "--only", "toy", "--recipe", tmp_path / "toy.toml", "--data", tiny.data, "--out", out) == 0
    detector = Detector.load(out)
    real, fake = (detector.analyze_with_maps(portrait(seed=900, fake=fake)) for fake in (False, True))
    assert real.result["faces"][0]["scores"]["toy"] < 0.3 < 0.7 < fake.result["faces"][0]["scores"]["toy"]
    assert all("toy" in one.combination.weights for one in detector.calibration.modes["full"].stackers.values())
    for saliency in (fake.maps[0]["toy"], compute_score_cam(detector.predictor, fake.crops[0], "toy", 4)):
        assert saliency.view.scale == 2 and np.ptp(saliency.grid) > 0
    assert detector.manifest.checksums["wavie"] == Bundle.open(tiny.bundle).manifest.checksums["wavie"]


def test_whatever_changes_the_result_misses_the_cache(tiny, tmp_path):
    def checksum(command, member, *changes):
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        options = [part for change in changes for part in ("--set", change)]
        assert tiny.run(command, "--only", member, "--data", tiny.data, "--out", out, *options) == 0
        return Bundle.open(out).manifest.checksums[member]

    known, other = Bundle.open(tiny.bundle).manifest.checksums, f'backbones.clip.repo="{tmp_path.as_posix()}/clip"'
    assert checksum("ensemble", "global") == known["global"]
    streams = [checksum("ensemble", "global", change) for change in ("global.view.span=1", "framing.detail=40")]
    heads = []
    for seed, quick_gelu in ((1, True), (2, True), (2, False)):  # Each time in the same directory, in the same shape.
        write_tiny_clip(tmp_path / "clip", seed, quick_gelu)
        heads.append(checksum("wavie", "scene", other))
    assert len({*streams, *heads, known["global"], known["scene"]}) == 7


def test_start_continues_a_bundle_and_refuses_one_that_does_not_fit(tiny, tmp_path, capsys):
    options = ("--only", "texture", "--data", tiny.data, "--start", tiny.bundle)
    assert tiny.run("wavie", *options, "--out", tmp_path / "a", "--set", "texture.stages=[{schedule={steps=0}}]") == 0
    assert (
        Bundle.open(tmp_path / "a").manifest.checksums["texture"]
        == Bundle.open(tiny.bundle).manifest.checksums["texture"]
    )
    assert tiny.run("wavie", *options, "--out", tmp_path / "b", "--set", "texture.hidden=4") == 2
    assert "another shape" in capsys.readouterr().err


def test_a_transferred_calibration_keeps_the_thresholds_and_adds_a_decision_for_clips(tiny, tmp_path, capsys):
    out, start = shutil.copytree(tiny.bundle, tmp_path / "out"), Bundle.open(tiny.bundle)
    modes = {task: start.manifest.calibration.modes[task] for task in ("full", "fast")}
    old = start.manifest.calibration.model_copy(update={"modes": modes})
    save_bundle(update_bundle(start, calibration=old), tmp_path / "start")
    changes = (
        "calibration.transfer_samples=20",
        "scene.clips=true",
        "wavie.clips=true",
        "texture.clips=true",
        "scene.stages=[{schedule={steps=0}}]",
        "wavie.stages=[{schedule={steps=0}}]",
        "texture.stages=[{schedule={steps=0}}]",
    )
    options = [
        "--data",
        tiny.data,
        "--start",
        tmp_path / "start",
        *(part for one in changes for part in ("--set", one)),
    ]
    assert tiny.run("wavie", *options, "--out", out) == 0
    new = Bundle.open(out).manifest.calibration.modes
    assert new["full"].fake_above == pytest.approx(modes["full"].fake_above)
    assert set(new["clip"].stackers["generated"].combination.weights) == {"wavie", "scene"}
    assert tiny.run("wavie", *options, "--out", tmp_path / "empty") == 2
    assert "same scoring members" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["default", "shipped"])
def test_the_built_in_recipes_have_each_target_type_in_fast_on_two_views_of_the_small_backbone(name):
    specs = read_recipe(name, ["wavie.wavelet=false"]).members
    fast = [spec for spec in specs.values() if spec.fast]
    assert {spec.target_type for spec in fast} == {"swap", "video", "generated", "drawing", "processing"}
    assert len({spec.view for spec in fast}) == 2 and {spec.backbone for spec in fast} == {"small"}
    assert specs["wavie"].wavelet is False


def test_the_paper_recipe_is_as_published_and_trains(tiny, tmp_path, monkeypatch):
    paper, small = read_recipe("paper"), read_recipe(str(tiny.recipe))
    lora, stages = paper.members["local"].lora, [stage for own in paper.stages.values() for stage in own]
    assert (paper.backbones["dino"].repo, lora.rank, lora.alpha, lora.dropout) == (
        "facebook/dinov2-giant",
        32,
        64,
        0.15,
    )
    assert [(own[-1].schedule.steps, own[-1].schedule.batch_size) for own in paper.stages.values()][1:] == [
        (10_000, 32)
    ] * 3
    assert (paper.members["wavie"].view, paper.crop_config.detail) == (InputConfig(margin=20), 0)
    assert not any(stage.schedule.max_gradient_norm for stage in stages)

    text = (
        (RECIPE_DIRECTORY / "paper.toml")
        .read_text()
        .replace("= 10000", "= 1")
        .replace("= 1000", "= 1")
        .replace("153310", "20")
    )
    (tmp_path / "paper.toml").write_text(text)
    changes = [f'backbones.{name}.repo="{source.repo}"' for name, source in small.backbones.items()]
    changes += [*(f"{name}.view.size=56" for name in paper.members), "calibration={false_alarms=0.3,misses=0.3}"]
    options = ["--recipe", tmp_path / "paper.toml", *(part for change in changes for part in ("--set", change))]
    orders, draw_sample_order = [], training.draw_sample_order
    monkeypatch.setattr(
        training, "draw_sample_order", lambda *args: orders.append(draw_sample_order(*args)) or orders[-1]
    )
    for command in ("wavie", "ensemble"):
        assert tiny.run(command, "--data", tiny.data, "--out", tmp_path / "out", *options) == 0
    assert len({tuple(order) for order in orders}) == len(stages)
    detector = Detector.load(tmp_path / "out")
    analysis = detector.analyze_with_maps(portrait())
    logits = detector.predictor.predict(analysis.crops, list(paper.members))[0].logits
    raw = {name: float(torch.tensor(logit).sigmoid()) for name, logit in logits.items()}
    expected = raw | {"ensemble": compute_vote(raw, {"local": 1, "global": 2, "fusion": 2})}
    assert analysis.result["faces"][0]["scores"] == pytest.approx(expected, abs=1e-4)
