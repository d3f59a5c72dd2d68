from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detector.bundle.calibration import Decision, LinearCombination, Stacker
from detector.decision.aggregation import MULTI_FACE_REASON, PictureScore, Thresholds, classify_image
from detector.decision.scoring import get_top_contributor, score_face
from detector.faces.quality import Quality, QualityLimits

COMBINATIONS = {name: LinearCombination(weights={name: 1}, bias=0) for name in ("face", "scene")}
STACKERS = {
    "swap": Stacker(combination=COMBINATIONS["face"], limits=QualityLimits(min_sharpness=0.01)),
    "generated": Stacker(combination=COMBINATIONS["scene"], limits=QualityLimits(min_sharpness=0.01, max_blockiness=3)),
}
DECISION = Decision(stackers=STACKERS, real_below=-1, fake_above=2, multi_face_penalty=1)
THRESHOLDS = Thresholds.from_decision(DECISION)
SEVERITY = {"likely_real": -1, "uncertain": 0, "likely_fake": 1}
LOGITS = st.floats(-12, 12)


def create_face(logit, scene=-20, stackers=STACKERS, **quality):
    clean = {"size": 200, "sharpness": 1, "noise": 0, "confidence": 1, "blockiness": 1}
    return score_face({"face": logit, "scene": scene}, Quality(**clean | quality), stackers)


def classify(*faces, **options):
    return classify_image(faces, THRESHOLDS, **options)


def get_verdict(*faces):
    return classify(*faces).verdict


@pytest.mark.parametrize(("logit", "expected"), [(-1.1, "likely_real"), (0, "uncertain"), (2.1, "likely_fake")])
def test_thresholds(logit, expected):
    assert get_verdict(create_face(logit)) == get_verdict(create_face(-20, scene=logit)) == expected


def test_the_positive_stacker_gives_the_finding_and_the_top_contributor():
    for one, finding, top_contributor in (
        (create_face(3), "swap", "face"),
        (create_face(-9, scene=3), "generated", "scene"),
    ):
        result = classify(one)
        assert (result.finding, result.faces[0]["finding"]) == (finding, finding)
        manifest = SimpleNamespace(scoring_models={"face": "swap", "scene": "generated"})
        assert get_top_contributor({"face": 3, "scene": 3}, STACKERS[one.forgery_type], manifest) == top_contributor
    assert classify(create_face(1)).finding is None


@pytest.mark.parametrize(
    ("quality", "reason"),
    [
        ({"size": 30}, "small"),
        ({"sharpness": 0}, "blurred"),
        ({"noise": 30}, "noisy"),
        ({"confidence": 0}, "hard"),
        ({"drawn": True}, "not a photograph"),
    ],
)
@pytest.mark.parametrize("logit", [-9, 9])
def test_poor_faces_abstain_with_the_reason(quality, reason, logit):
    result = classify(create_face(logit, **quality))
    assert result.verdict == "uncertain" and reason in result.faces[0]["reasons"][0]


@pytest.mark.parametrize(("logit", "expected"), [(-1.5, "likely_real"), (3, "likely_fake")])
def test_a_compressed_face_needs_stronger_evidence(logit, expected):
    assert (
        get_verdict(create_face(logit, blockiness=1.3))
        == get_verdict(create_face(3 * logit, blockiness=1.5))
        == expected
    )
    result = classify(create_face(logit, blockiness=1.5))
    assert result.verdict == "uncertain" and "compressed" in result.faces[0]["reasons"][0]
    assert get_verdict(create_face(3 * logit, blockiness=2.5)) == "uncertain"


def test_a_video_swap_is_reported_as_a_swap():
    assert classify(create_face(3, stackers={"video": STACKERS["swap"]})).finding == "swap"


def test_each_stacker_has_its_own_limits():
    assert get_verdict(create_face(-9, scene=3, blockiness=2.5)) == "likely_fake"


def test_a_crowd_needs_stronger_evidence_and_compression_adds_to_that():
    others = [create_face(-5)] * 9
    assert classify(create_face(3), *others).faces[0]["reasons"] == [MULTI_FACE_REASON]
    assert get_verdict(*others, create_face(3)) == get_verdict(*others, create_face(7, blockiness=1.5)) == "uncertain"
    assert get_verdict(*others, create_face(6)) == get_verdict(create_face(7, blockiness=1.5)) == "likely_fake"


def test_only_a_small_face_that_cannot_be_judged_allows_likely_real():
    assert get_verdict(create_face(-5), create_face(9, size=25)) == "likely_real"
    assert (
        get_verdict(create_face(-5), create_face(9, noise=30))
        == get_verdict(create_face(-5), create_face(9, confidence=0.94))
        == "uncertain"
    )


def test_a_small_bystander_does_not_dilute_the_subject():
    alone, with_avatar = classify(create_face(2.6)), classify(create_face(2.6), create_face(-5, size=45))
    assert with_avatar.verdict == "likely_fake" and with_avatar.score == pytest.approx(alone.score, abs=0.005)
    assert (
        get_verdict(create_face(-5), create_face(2.6, size=45))
        == get_verdict(create_face(-5), create_face(9, size=60, noise=30))
        == "uncertain"
    )


def test_the_leading_face_determines_the_verdict():
    groups = (-5, -3, -2), (-5, 1, -2), (-5, 1, 9), (-0.5, -5, -0.2)
    assert [classify(*map(create_face, logits)).leading_index for logits in groups] == [0, 1, 2, 0]


@pytest.mark.parametrize(
    ("one", "trusted", "expected"),
    [
        (create_face(-9), False, ("uncertain", None)),
        (create_face(-9, scene=0.5), False, ("likely_fake", "generated")),
        (create_face(9, size=30), False, ("uncertain", None)),
        (create_face(-9), True, ("likely_fake", None)),
    ],
)
def test_a_declaration_needs_the_pixels_or_a_trusted_signer_for_likely_fake(one, trusted, expected):
    result = classify(one, provenance={"declares_ai": True, "trusted": trusted})
    assert (result.verdict, result.finding) == expected and result.score == classify(one).score


def test_more_real_faces_do_not_raise_the_false_positive_rate():
    logits = np.random.default_rng(0).exponential(1, (1500, 8)) - 1
    alone, together = (
        np.mean([get_verdict(*map(create_face, row[:count])) == "likely_fake" for row in logits]) for count in (1, 8)
    )
    assert 0.03 < alone < 0.07 and together < alone + 0.015


FACES = st.fixed_dictionaries(
    {
        "logit": LOGITS,
        "scene": LOGITS,
        "size": st.floats(20, 400),
        "blockiness": st.floats(1, 4),
        "noise": st.sampled_from([0, 0, 0, 30]),
    }
)


@settings(max_examples=300)
@given(st.lists(FACES, min_size=1, max_size=4), st.integers(0, 3), st.floats(0, 9), st.integers(0, 16))
def test_the_verdict_is_monotonic_in_logits_and_lower_quality_only_abstains(faces, index, more, crowd):
    faces = sorted(faces + [{"logit": -9, "size": 20}] * crowd, key=lambda one: -one["size"])
    index = min(index, len(faces) - crowd - 1)

    def severity(name=None, step=0):
        changed = [
            one | {name: one[name] + step} if name and position == index else one for position, one in enumerate(faces)
        ]
        return SEVERITY[get_verdict(*(create_face(**one) for one in changed))]

    assert severity("logit", more) >= severity() <= severity("scene", more)
    assert {severity("blockiness", more), severity("noise", 30)} <= {0, severity()}


@given(st.lists(st.tuples(st.floats(-1e4, 1e4), LOGITS, st.floats(1, 4)), min_size=1, max_size=6))
def test_photo_agrees_with_its_faces(faces):
    result = classify(*(create_face(logit, scene, blockiness=blockiness) for logit, scene, blockiness in faces))
    scores = [one["score"] for one in result.faces]
    assert min(scores) - 1e-4 <= result.score <= max(scores) + 1e-4
    assert (result.verdict == "likely_fake") == any(one["verdict"] == "likely_fake" for one in result.faces)
    assert all(bool(one["reasons"]) == (one["verdict"] == "uncertain") for one in result.faces)


def test_the_generated_logit_is_pooled_over_a_group_but_the_swap_logit_is_not():
    generated = classify(*[create_face(-9, scene=2.5)] * 8)
    assert (generated.verdict, generated.finding) == ("likely_fake", "generated")
    assert generated.score == classify(create_face(-9, scene=2.5)).score
    assert get_verdict(*[create_face(2.5)] * 8) == "uncertain"


def test_a_real_face_beside_a_generated_one_is_not_called_fake():
    result = classify(create_face(-9, scene=12), create_face(-9, scene=-4))
    assert [face["verdict"] for face in result.faces] == ["likely_fake", "likely_real"]


def test_the_whole_picture_view_counts_for_a_group():
    group, small = [create_face(-9, scene=1)] * 4, [create_face(-9, scene=1, size=25)] * 4
    assert classify(*group).verdict == classify(*small).verdict == "uncertain"
    assert classify(*group, picture=PictureScore(3.5, False)).verdict == "likely_fake"
    assert classify(*small, picture=PictureScore(3.5, True)).verdict == "likely_fake"
    assert classify(*[create_face(-9, scene=-2)] * 4, picture=PictureScore(3.5, True)).verdict == "uncertain"


@pytest.mark.parametrize(
    ("face", "expected"),
    [
        (create_face(-0.9), "real"),
        (create_face(-0.5), None),
        (create_face(0.5), "fake"),
        (create_face(9, noise=30), None),
        (create_face(-9), None),
        (create_face(9), None),
    ],
)
def test_only_a_scorable_uncertain_face_has_a_leaning(face, expected):
    result = classify(face)
    assert result.leaning == result.faces[0]["leaning"] == expected
