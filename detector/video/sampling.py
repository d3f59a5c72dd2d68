"""Samples and scores a fixed number of frames, whatever the clip's duration."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from PIL import Image

from detector.bundle.calibration import Decision
from detector.core.results import Mode
from detector.decision.scoring import create_observation, score_face
from detector.faces.detection import FaceDetector
from detector.faces.measurement import MeasuredFaceCrop, crop_faces
from detector.inference import threads
from detector.inference.predictor import PredictionRequest, Predictor
from detector.inference.progress import Progress
from detector.media.clip import Clip
from detector.media.photo import downscale
from detector.video.tracking import Detection, Track, track_faces

UNIFORM_FRAME_COUNT = 10  # Two in each fifth of the clip.
EXTRA_FRAME_COUNT = 4  # Sampled if the uniform frames are inconclusive.
SCENE_COUNT = 3  # The frames on which `faceless` members run. Being generated is a property of the whole clip.
MAX_FACES = 4  # Per frame.
PREVIEW_SIDE = 720


@dataclass(frozen=True)
class FrameResult:
    time: float
    detections: list[Detection]
    unchecked_size: float  # Of the largest face beyond MAX_FACES.
    preview: Image.Image | None


@dataclass(frozen=True)
class VideoResult:
    frames: list[FrameResult]  # In time order.
    tracks: list[Track]


def analyze_video(
    clip: Clip, face_detector: FaceDetector, predictor: Predictor, mode: Mode, maps: bool, progress: Progress
) -> VideoResult:
    manifest, results = predictor.manifest, dict[float, FrameResult]()
    task, decision = manifest.calibrated.get_frame_task(mode), manifest.calibrated.get_frame_decision(mode)
    (own_members, scene_members), scene_logits = manifest.split_members(task), dict[str, float]()

    def report_progress() -> None:
        progress(len(results), UNIFORM_FRAME_COUNT + EXTRA_FRAME_COUNT)

    def crop_frame(frame: tuple[float, Image.Image]) -> tuple[FrameResult, list[MeasuredFaceCrop]]:
        time, image = frame
        # Recovery is skipped: a face that is missed in this frame is usually detected in another.
        detected = face_detector.detect_faces(image, False)
        faces, unchecked_size = crop_faces(image, clip.size, detected, manifest.crop_config, MAX_FACES)
        preview = downscale(image, PREVIEW_SIDE / max(image.size)) if maps else None
        return FrameResult(time, [], unchecked_size, preview), faces

    def analyze_frames(times: Sequence[float], tolerance: float) -> list[FrameResult]:
        """Predict all frames' faces in one call, which is one batch on a GPU."""
        frames = (frame for frame in clip.decode_frames(times, tolerance, report_progress) if frame[0] not in results)
        cropped = list(threads.parallel_map(crop_frame, frames, len(times)))
        faces = [(frame, face) for frame, frame_faces in cropped for face in frame_faces]

        def report_faces(completed: int, total: int) -> None:
            progress(len(results) + completed * len(cropped) // total, UNIFORM_FRAME_COUNT + EXTRA_FRAME_COUNT)

        requests = [PredictionRequest(face.frame, own_members, maps) for _, face in faces]
        if scene_members and not scene_logits:
            largest = [frame_faces[0].frame for _, frame_faces in cropped if frame_faces]
            requests += [PredictionRequest(crop, scene_members) for crop in _select_evenly(largest, SCENE_COUNT)]
        predictions = predictor.run_requests(requests, report_faces)
        if scenes := predictions[len(faces) :]:
            scene_logits.update({name: fmean(one.logits[name] for one in scenes) for name in scene_members})
        for (frame, face), prediction in zip(faces, predictions, strict=False):
            logits = {name: (scene_logits | prediction.logits)[name] for name in manifest.get_member_names(task)}
            observation = create_observation(face, logits, manifest)
            score = score_face(logits, observation.quality, decision.stackers)
            frame.detections.append(Detection(frame.time, observation, score, prediction, face.frame))
        results.update({frame.time: frame for frame, _ in cropped})
        return [results[time] for time in sorted(results)]

    interval = clip.duration / UNIFORM_FRAME_COUNT
    uniform = analyze_frames([(index + 0.5) * interval for index in range(UNIFORM_FRAME_COUNT)], interval / 4)
    frames = analyze_frames(_select_extra_times(uniform, interval, decision), interval / 8)
    return VideoResult(frames, track_faces([frame.detections for frame in frames]))


def _select_evenly[Item](items: Sequence[Item], count: int) -> list[Item]:
    """Return the middle item of each of up to `count` equal parts."""
    return [items[part[len(part) // 2]] for part in np.array_split(range(len(items)), count) if len(part)]


def _select_extra_times(frames: Sequence[FrameResult], interval: float, decision: Decision) -> list[float]:
    """Return times on both sides of the highest-scoring frames, or none if the clip is clearly real or fake."""
    logits = {
        frame.time: max(one.score.weighted_logit for one in frame.detections) for frame in frames if frame.detections
    }
    if not logits:  # A face may appear only between the uniform frames.
        step = interval * UNIFORM_FRAME_COUNT / EXTRA_FRAME_COUNT
        return [(index + 0.5) * step + interval / 2 for index in range(EXTRA_FRAME_COUNT)]
    is_clear = max(logits.values()) < 0 or np.median([*logits.values()]) > 2 * decision.fake_above
    if is_clear and len(logits) > len(frames) / 2:
        return []
    top_times = sorted(logits, key=lambda time: -logits[time])[: EXTRA_FRAME_COUNT // 2]
    return sorted(time + side * interval / 3 for time in top_times for side in (-1, 1))
