"""The analysis pipeline behind the page, the API, the command line and the library."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import get_args

import torch
from PIL import Image

from detector import __version__
from detector.bundle.calibration import PICTURE_TASKS
from detector.bundle.loading import Bundle
from detector.core.results import Mode, Result
from detector.core.settings import read_settings
from detector.decision.aggregation import PROMINENT_SIZE_RATIO, PictureScore, Thresholds, classify_image
from detector.decision.scoring import (
    compute_member_scores,
    create_observation,
    get_top_contributor,
    is_drawing,
    logit_to_probability,
    score_face,
)
from detector.errors import PhotoError
from detector.explain.analysis import Analysis
from detector.faces.cropping import CropConfig, FaceCrop, crop_face
from detector.faces.detection import FaceDetector
from detector.faces.geometry import Face
from detector.faces.measurement import MeasuredFaceCrop, crop_faces
from detector.inference import threads
from detector.inference.predictor import PredictionRequest, Predictor
from detector.inference.progress import Progress, ignore_progress
from detector.media.clip import Clip
from detector.media.files import Source, open_clip, open_file
from detector.media.photo import is_animation, make_preview, make_working_copy, open_image, read_stream_bytes
from detector.provenance.credentials import CredentialReader
from detector.provenance.summary import (
    create_empty_provenance,
    get_provenance_notes,
    read_clip_provenance,
    read_photo_provenance,
)
from detector.video.classification import classify_video
from detector.video.sampling import UNIFORM_FRAME_COUNT, analyze_video

MAX_FACES = 20
MIN_CROWD_SIZE = 3  # From this many faces, the whole picture replaces each face's own scene view.
NO_FACE = "No face was found. A face may be too small, hidden or turned away."
UNRELIABLE = "Without a face, low scores are unreliable: they do not show that the picture is real."
WHOLE_PICTURE = "No face was found, so the picture was judged as a whole."
FIRST_FRAME = "The file holds several frames or pages, and only the first was checked."


def crop_picture(photo: Image.Image, crop_config: CropConfig) -> FaceCrop:
    """Return the centre square of `photo`, as the input of the whole-picture view."""
    return crop_face(photo, Face((0, 0, *photo.size), 0), crop_config)


def _count_own_scenes(faces: Sequence[MeasuredFaceCrop]) -> int:
    """Return how many of the largest faces keep their own scene view: in a crowd, only one that dominates it."""
    if len(faces) < MIN_CROWD_SIZE:
        return len(faces)
    return int(faces[1].quality.size < PROMINENT_SIZE_RATIO * faces[0].quality.size)


class Detector:
    """Thread-safe."""

    def __init__(
        self, predictor: Predictor, face_detector: FaceDetector | None = None, trust_list: Path | None = None
    ) -> None:
        self.predictor, self.manifest = predictor, predictor.manifest
        self.face_detector, self.credentials = face_detector or FaceDetector(), CredentialReader(trust_list)
        self.calibration = self.manifest.calibrated

    @classmethod
    def load(cls, model: str | Path | None = None, device: str | None = None, mode: Mode = "full") -> "Detector":
        """`model` is a directory or a Hub id; by default FACETELL_MODEL, else the shipped bundle.

        The backbones of `mode` load now, and any other at first use.
        """
        settings = read_settings()
        bundle = Bundle.open(model or settings.model)
        predictor = Predictor(bundle, torch.device(device) if device else None)
        predictor.load_backbones(bundle.manifest.get_member_names(mode))
        return cls(predictor, FaceDetector(predictor.device), settings.trust_list)

    def analyze(self, source: Source, mode: Mode = "full") -> Result:
        """Analyze a photo or a clip given as a path, bytes or a PIL image. An unreadable one sets `error`."""
        return self.analyze_with_maps(source, mode, maps=False).result

    def analyze_with_maps(
        self, source: Source, mode: Mode = "full", maps: bool = True, progress: Progress = ignore_progress
    ) -> Analysis:
        """Like `analyze`, and also return the face crops and saliency maps."""
        result = self.create_result(mode)
        try:
            if isinstance(source, Image.Image):
                return self._analyze_photo(source, result, maps, progress)
            with open_file(source) as file:
                result["sha256"] = hashlib.file_digest(file, "sha256").hexdigest()
                if clip := open_clip(file):
                    with clip:
                        return self._analyze_clip(clip, result, maps, progress)
                return self._analyze_photo(read_stream_bytes(file), result, maps, progress)
        except PhotoError as error:
            return Analysis(self.create_result(mode) | {"sha256": result["sha256"], "error": str(error)})

    examine = analyze_with_maps  # The documented name.

    def create_result(self, mode: Mode) -> Result:
        if mode not in get_args(Mode):
            raise ValueError(f"mode must be 'full' or 'fast', not {mode!r}")
        decision = self.calibration.modes[mode]
        return Result(
            verdict=None,
            finding=None,
            leaning=None,
            score=None,
            notes=[],
            error=None,
            provenance=create_empty_provenance(),
            faces=[],
            leading_face=None,
            picture_scores={},
            sha256=None,
            size=None,
            duration=None,
            mode=mode,
            thresholds={
                "real_below": logit_to_probability(decision.real_below),
                "fake_above": logit_to_probability(decision.fake_above),
            },
            model=self.manifest.version,
            software=__version__,
        )

    def _analyze_photo(self, source: bytes | Image.Image, result: Result, maps: bool, progress: Progress) -> Analysis:
        with threads.reserve_cores():
            with open_image(source, reduced=True) as (image, size):
                result["provenance"] = read_photo_provenance(self.credentials, source, image)
                result["notes"] += get_provenance_notes(result["provenance"])
                result["notes"] += [FIRST_FRAME] * is_animation(image)
                photo, result["size"] = make_working_copy(image, size)
                del image
            detected, preview = self.face_detector.detect_faces(photo), make_preview(photo) if maps else None
            crop_config = self.manifest.crop_config
            faces, unchecked_size = crop_faces(photo, result["size"] or photo.size, detected, crop_config, MAX_FACES)
            min_face_size = Thresholds.from_decision(self.calibration.modes[result["mode"]]).min_face_size
            # One face of a scorable size has its own scene view. Otherwise the whole picture is scored.
            has_scene_view = len(faces) == 1 and faces[0].quality.size >= min_face_size
            picture = None if has_scene_view else crop_picture(photo, crop_config)
        del photo  # Release a large image before inference.
        if not faces:
            return Analysis(self._classify_faceless(picture, result), preview)
        if unchecked_size:
            result["notes"].append(f"Only the {MAX_FACES} largest of {len(detected)} faces were checked.")
        return self.classify_faces(faces, result, unchecked_size, preview, progress, picture)

    def classify_faces(
        self,
        faces: Sequence[MeasuredFaceCrop],
        result: Result,
        unchecked_size: float = 0,
        preview: Image.Image | None = None,
        progress: Progress = ignore_progress,
        picture: FaceCrop | None = None,
    ) -> Analysis:
        """Fill in `result`. `faces` are ordered by size, descending. Maps are computed if there is a `preview`."""
        manifest, mode = self.manifest, result["mode"]
        decision, members = self.calibration.modes[mode], manifest.get_member_names(mode)
        own_members, scene_members = manifest.split_members(mode)
        own_scene_count = _count_own_scenes(faces) if picture else len(faces)
        requests = [
            PredictionRequest(face.frame, members if index < own_scene_count else own_members, bool(preview))
            for index, face in enumerate(faces)
        ]
        picture_members = manifest.get_member_names(PICTURE_TASKS[mode]) + scene_members * (
            own_scene_count < len(faces)
        )
        if picture and picture_members:
            requests.append(PredictionRequest(picture, tuple(dict.fromkeys(picture_members))))
        predictions = self.predictor.run_requests(requests, progress)
        picture_logits = predictions.pop().logits if len(requests) > len(faces) else {}
        observations = [
            create_observation(face, {name: (picture_logits | one.logits)[name] for name in members}, manifest)
            for face, one in zip(faces, predictions, strict=True)
        ]
        picture_score = self._score_picture(picture_logits, mode)
        scores = [score_face(one.logits, one.quality, decision.stackers) for one in observations]
        image = classify_image(
            scores, Thresholds.from_decision(decision), result["provenance"], unchecked_size, picture_score
        )
        image.update_result(result, "Face")
        contributors = []
        for face, observation, score, prediction in zip(image.faces, observations, scores, predictions, strict=True):
            face.update({"box": observation.box, "scores": compute_member_scores(observation.logits, manifest)})
            stacker = decision.stackers["generated" if face["finding"] == "generated" else score.forgery_type]
            contributors.append(get_top_contributor(prediction.logits, stacker, manifest))
        crops, maps = [face.frame for face in faces], [one.maps for one in predictions]
        return Analysis(result, preview, crops, maps, contributors, [], observations, scores, picture_score)

    def _score_picture(self, logits: Mapping[str, float], mode: Mode) -> PictureScore | None:
        """Return None unless `logits` are of a photograph, and the bundle can combine them in `mode`."""
        decision = self.calibration.modes.get(PICTURE_TASKS[mode])
        if not decision or not logits or is_drawing(logits, self.manifest):
            return None
        logit = decision.stackers["generated"].combination.compute_logit(logits)
        return PictureScore(logit, logit > decision.fake_above)

    def _classify_faceless(self, picture: FaceCrop | None, result: Result) -> Result:
        members = self.manifest.get_member_names(task := PICTURE_TASKS[result["mode"]])
        logits = self.predictor.predict([picture], members)[0].logits if picture and members else {}
        result["picture_scores"] = compute_member_scores(logits, self.manifest)
        if (score := self._score_picture(logits, result["mode"])) and score.is_positive:
            result.update(
                {"verdict": "likely_fake", "finding": "generated", "score": logit_to_probability(score.logit)}
            )
            result["thresholds"]["fake_above"] = logit_to_probability(self.calibration.modes[task].fake_above)
            result["notes"].append(WHOLE_PICTURE)
        else:
            result["verdict"] = "no_face"
            result["notes"] += [NO_FACE, *[UNRELIABLE] * bool(result["picture_scores"])]
        return result

    def _analyze_clip(self, clip: Clip, result: Result, maps: bool, progress: Progress) -> Analysis:
        result["provenance"] = read_clip_provenance(self.credentials, clip)
        result["notes"] += get_provenance_notes(result["provenance"])
        clip.index(on_progress=lambda: progress(0, UNIFORM_FRAME_COUNT))
        video = analyze_video(clip, self.face_detector, self.predictor, result["mode"], maps, progress)
        result.update({"size": list(clip.size), "duration": round(clip.duration, 3)})
        if not video.tracks:
            result["notes"].append(NO_FACE)
        return classify_video(video, self.manifest, result)
