"""Builds a clip's result from its tracks."""

import numpy as np

from detector.bundle.manifest import Manifest
from detector.core.results import FaceResult, Result
from detector.decision.aggregation import Thresholds, classify_image
from detector.decision.scoring import compute_member_scores, get_top_contributor, logit_to_probability, score_track
from detector.explain.analysis import Analysis, FrameAnalysis
from detector.video.sampling import MAX_FACES, FrameResult, VideoResult
from detector.video.tracking import Track

TOP_FRAME_COUNT = 3
UNCALIBRATED_NOTE = "This model was not calibrated on clips, so its thresholds for photos stand in."


def classify_video(video: VideoResult, manifest: Manifest, result: Result) -> Analysis:
    """Fill in `result`."""
    calibration = manifest.calibrated
    decision, rule = calibration.get_frame_decision(result["mode"]), calibration.get_clip_rule(result["mode"])
    thresholds, contributors = Thresholds.from_decision(decision, rule), []
    result["verdict"] = "no_face"
    result["thresholds"] = {
        "real_below": logit_to_probability(thresholds.real_below),
        "fake_above": logit_to_probability(thresholds.fake_above),
    }
    if video.tracks:
        scores = [score_track([detection.score for detection in track], decision, rule) for track in video.tracks]
        unchecked_size = max(frame.unchecked_size for frame in video.frames)
        classify_image(scores, thresholds, result["provenance"], unchecked_size).update_result(result, "Person")
        for face, track, score in zip(result["faces"], video.tracks, scores, strict=True):
            top = sorted(track, key=lambda detection: -detection.score.weighted_logit)[:TOP_FRAME_COUNT]
            face.update({"box": top[0].observation.box, "telling": [detection.time for detection in top]})
            _add_timeline(face, track, manifest)
            stacker = decision.stackers["generated" if face["finding"] == "generated" else score.forgery_type]
            contributors.append(get_top_contributor(top[0].prediction.logits, stacker, manifest))
        result["notes"] += [f"Only the {MAX_FACES} largest faces in a frame were checked."] * bool(unchecked_size)
        result["notes"] += [UNCALIBRATED_NOTE] * (not calibration.clips)
    result["notes"].append(f"{len(video.frames)} frames were checked. Sound is not checked.")
    frames = [
        _create_frame_analysis(frame, video, contributors, manifest, result) for frame in video.frames if frame.preview
    ]
    return Analysis(result, top_contributors=contributors, moments=frames)


def _add_timeline(face: FaceResult, track: Track, manifest: Manifest) -> None:
    logits = [detection.observation.logits for detection in track]
    face["scores"] = compute_member_scores(
        {name: float(np.mean([one[name] for one in logits])) for name in logits[0]}, manifest
    )
    face["timeline"] = [
        {"time": one.time, "box": one.observation.box, "score": logit_to_probability(one.score.logit)} for one in track
    ]


def _create_frame_analysis(
    frame: FrameResult, video: VideoResult, contributors: list[str], manifest: Manifest, result: Result
) -> FrameAnalysis:
    indices = [next(i for i, track in enumerate(video.tracks) if detection in track) for detection in frame.detections]
    faces = [result["faces"][index].copy() for index in indices]
    for face, detection in zip(faces, frame.detections, strict=True):
        face.update({"box": detection.observation.box, "score": logit_to_probability(detection.score.logit)})
        face["scores"] = compute_member_scores(detection.observation.logits, manifest)
    crops, maps = [one.crop for one in frame.detections], [one.prediction.maps for one in frame.detections]
    analysis = Analysis(
        result | {"faces": faces}, frame.preview, crops, maps, [contributors[index] for index in indices]
    )
    return FrameAnalysis(frame.time, [index + 1 for index in indices], analysis)
