import json
import shutil
from pathlib import Path

import pytest

from detector import Detector
from detector.bundle.loading import Bundle
from detector.bundle.manifest import Metrics
from detector.errors import BundleError
from tests.samples import COFFEE, EILEEN, FIXTURES, GRACE, portrait
from train.bundles import update_bundle
from train.release.saving import save_bundle


@pytest.fixture
def directory(tiny, tmp_path):
    return shutil.copytree(tiny.bundle, tmp_path / "bundle")


@pytest.mark.parametrize("part", ["wavie", "int8", "fusion"])
def test_one_changed_byte_is_refused(directory, part):
    data = bytearray((directory / f"{part}.safetensors").read_bytes())
    data[-1] ^= 1
    (directory / f"{part}.safetensors").write_bytes(data)
    with pytest.raises(BundleError, match="checksum"):
        Detector.load(directory)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 5}, "format is 5"),
        ({"calibration": None}, "not calibrated"),
        ({"checksums": {}}, "no trained"),
        ({"checksums": {"../wavie": ""}}, "pattern"),
        ({"backbones": {}}, "not listed"),
        ({"members": {"wavie": {"kind": "os.path"}}}, "no kind"),
        ({"members": {"wavie": {"kind": "base"}}}, "no kind"),
    ],
)
def test_a_wrong_manifest_is_refused(directory, change, cause):
    path = directory / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(BundleError, match=cause):
        Detector.load(directory)


def test_a_format_3_bundle_runs_every_member_in_mode_full(directory, detector):
    manifest = json.loads((directory / "manifest.json").read_text()) | {"format": 3}
    for member in manifest["members"].values():
        del member["full"]
    (directory / "manifest.json").write_text(json.dumps(manifest))
    assert Detector.load(directory).analyze(portrait()) == detector.analyze(portrait())


def test_missing_tensors_are_refused(directory):
    bundle = Bundle.open(directory)
    save_bundle(update_bundle(bundle, {"local": dict(list(bundle.parts["local"].items())[1:])}), directory)
    with pytest.raises(BundleError, match="local weights do not fit"):
        Detector.load(directory)


@pytest.mark.parametrize("name", ["/no/such/directory", "nobody/nothing"])
def test_a_model_that_cannot_load_is_no_fallback(name, hub, monkeypatch):
    monkeypatch.setenv("FACETELL_MODEL", name)
    with pytest.raises(BundleError, match=name):
        Detector.load()


def test_version_follows_the_answers(directory):
    bundle = Bundle.open(directory)
    assert update_bundle(bundle, terms="Other terms.").manifest.version == bundle.manifest.version
    assert update_bundle(bundle, {"local": bundle.parts["global"]}).manifest.version != bundle.manifest.version


def test_a_new_version_drops_old_figures_and_keeps_new_ones(directory):
    figures = {"full": {"test": Metrics(real=1, fake=1, auroc=1, false_alarms=0, caught=1, missed=0, uncertain=0)}}
    measured = update_bundle(Bundle.open(directory), parent="edited by hand", figures=figures)
    assert measured.manifest.figures == figures
    assert update_bundle(measured, {"local": measured.parts["global"]}).manifest.figures == {}


def test_a_member_of_another_shape_is_refused(directory):
    manifest = json.loads((directory / "manifest.json").read_text())
    manifest["members"]["texture"]["hidden"] = 8
    (directory / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(BundleError, match="texture weights do not fit"):
        Detector.load(directory)


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("fixture", ["format1", "format2-bundle"])
def test_a_released_bundle_gives_the_results_that_its_own_release_gave(fixture, saved_again, tmp_path, monkeypatch):
    monkeypatch.chdir(FIXTURES / fixture)
    directory = Path("bundle")
    if saved_again:
        save_bundle(update_bundle(Bundle.open(directory)), directory := tmp_path)
    detector, recorded = Detector.load(directory), json.loads(Path("results.json").read_text())
    for name, photo in {
        "eileen": EILEEN,
        "grace": GRACE,
        "green": portrait(seed=900, fake=True),
        "coffee": COFFEE,
    }.items():
        for mode, old in recorded[name].items():
            new = detector.analyze(photo, mode)
            assert saved_again or new["model"] == old["model"]
            assert (new["verdict"], new["score"]) == (old["verdict"], pytest.approx(old["score"], abs=0.03))
            assert new["picture_scores"] == pytest.approx(old["picture_scores"], abs=0.05)
            for face, known in zip(new["faces"], old["faces"], strict=True):
                assert (face["box"], face["scores"]) == (known["box"], pytest.approx(known["scores"], abs=0.05))
