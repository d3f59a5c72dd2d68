import numpy as np
import pytest
import torch
from facenet_pytorch.models.utils.detect_face import detect_face
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage import data

from detector.faces.cropping import CropConfig, InputConfig, crop_face
from detector.faces.detection import FaceDetector
from detector.faces.geometry import Face, rotate_box
from detector.faces.mtcnn import PYRAMID_FACTOR, STAGE_THRESHOLDS, Mtcnn
from detector.inference import threads
from detector.media.edits import to_image
from tests.samples import COFFEE, EILEEN, GRACE, portrait, side_by_side

FACE_DETECTOR = FaceDetector()


def test_a_100_pixel_face_is_detected_in_12_megapixels():
    scene = Image.open(COFFEE).resize((4000, 3000))
    scene.paste(portrait(EILEEN, side=165), (3000, 500))
    (face,) = FACE_DETECTOR.detect_faces(scene)
    assert 85 < face.size < 115
    assert 3000 < face.box[0] < face.box[2] < 3165 and 500 < face.box[1] < face.box[3] < 665


@pytest.mark.parametrize("min_size", [20, 32, 77.5])
@torch.no_grad()
def test_the_cascade_equals_facenet_pytorch(min_size):
    mtcnn = Mtcnn()
    group = side_by_side(Image.open(EILEEN), portrait(side=150)).crop((170, 0, 640, 300))
    for photo, face_count in ((group, 2), (Image.open(COFFEE), 0), (Image.new("RGB", (90, 90)), 0)):
        (expected_boxes,), (expected_landmarks,) = detect_face(
            photo, min_size, *mtcnn.stages, STAGE_THRESHOLDS, PYRAMID_FACTOR, "cpu"
        )
        boxes, landmarks = mtcnn(np.asarray(photo), min_size)
        assert (boxes[:, 4] > 0.9).sum() == face_count
        assert boxes.ravel() == pytest.approx(expected_boxes.ravel().astype(float), abs=1e-3)
        assert landmarks.ravel() == pytest.approx(expected_landmarks.ravel().astype(float), abs=1e-3)


def test_autocast_does_not_change_detections():
    expected = FACE_DETECTOR.detect_faces(portrait())
    with torch.autocast("cpu", torch.bfloat16):
        assert FACE_DETECTOR.detect_faces(portrait()) == expected


@pytest.mark.parametrize("seed", range(4))
def test_detections_do_not_depend_on_the_thread_count(seed):
    photo = portrait(seed=seed, fake=True)
    multi_threaded = FACE_DETECTOR.detect_faces(photo)
    single_threaded, _ = threads.parallel_map(FACE_DETECTOR.detect_faces, [photo, photo], 2)
    assert (
        [(face.box, face.tilt) for face in single_threaded] == [(face.box, face.tilt) for face in multi_threaded] != []
    )


def test_faces_are_sorted_largest_first():
    faces = FACE_DETECTOR.detect_faces(side_by_side(portrait(side=120), portrait(EILEEN, side=260)))
    assert [face.box[0] > 120 for face in faces] == [True, False]


@pytest.mark.parametrize("turns", [1, 3])
def test_a_sideways_face_is_detected_and_cropped_upright(turns):
    photo = Image.open(EILEEN).crop((0, 0, 512, 300))
    sideways = photo.rotate(90 * turns, expand=True)
    crops = [
        crop_face(image, FACE_DETECTOR.detect_faces(image)[0], CropConfig()).extract_input(InputConfig(size=64))
        for image in (photo, sideways)
    ]
    assert np.abs(np.subtract(*crops, dtype=float)).mean() < 8


@pytest.mark.parametrize("degrees", [-60, -45, 30, 45])
def test_a_tilted_face_is_detected_and_its_roll_is_corrected(degrees):
    photo = Image.open(GRACE)
    tilted = photo.rotate(degrees, Image.Resampling.BICUBIC, expand=True)
    (upright,), (face,) = FACE_DETECTOR.detect_faces(photo), FACE_DETECTOR.detect_faces(tilted)
    assert upright.tilt is None and face.confidence > 0.99
    assert (90 * face.turns + face.roll_degrees + degrees + 180) % 360 - 180 == pytest.approx(0, abs=10)
    assert FACE_DETECTOR.detect_face_at(tilted, face.box).tilt
    crops = [
        crop_face(*pair, CropConfig()).extract_input(InputConfig(size=16)).convert("L")
        for pair in ((photo, upright), (tilted, face))
    ]
    assert np.corrcoef(*(np.ravel(crop) for crop in crops))[0, 1] > 0.8


def test_recovery_detects_an_underexposed_face():
    photo = to_image(np.asarray(portrait(side=220)) * 0.015)
    assert not FACE_DETECTOR.detect_faces(photo, recover=False)
    assert FACE_DETECTOR.detect_faces(photo)[0].recovered


@pytest.mark.parametrize("name", ["coffee", "rocket", "grass", "gravel", "brick", "hubble_deep_field", "moon"])
def test_images_without_faces_have_no_detections(name):
    assert FACE_DETECTOR.detect_faces(Image.fromarray(getattr(data, name)()).convert("RGB")) == []


@pytest.mark.parametrize("size", [(20, 20), (2000, 20), (21, 9000)])
def test_extreme_aspect_ratios_have_no_detections(size):
    assert FACE_DETECTOR.detect_faces(Image.new("RGB", size)) == []


@given(
    st.integers(20, 900), st.integers(20, 900), st.floats(0, 1), st.floats(0, 1), st.floats(12, 1200), st.integers(0, 3)
)
def test_every_crop_lies_in_the_photo(width, height, x, y, size, turns):
    box = (x * width - size * 0.4, y * height - size / 2, x * width + size * 0.4, y * height + size / 2)
    crop = crop_face(Image.new("RGB", (width, height)), Face(box, 1, turns), CropConfig())
    for config in (InputConfig(size=28), InputConfig(scale=3, size=28, share=0.9), InputConfig(size=28, margin=20)):
        left, top, right, bottom = crop.get_window_in_photo(config)
        assert -1e-6 <= left < right <= width + 1e-6 and -1e-6 <= top < bottom <= height + 1e-6
        assert crop.extract_input(config).size == (28, 28)


@given(st.integers(0, 3))
def test_rotate_box_matches_image_rotation(turns):
    image = Image.new("L", (50, 30))
    image.paste(255, (5, 10, 20, 18))
    assert image.rotate(90 * turns, expand=True).getbbox() == rotate_box((5, 10, 20, 18), image.size, turns)
