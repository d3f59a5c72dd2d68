"""A result with the images and saliency maps that are needed to display it."""

from dataclasses import dataclass, field

from PIL import Image

from detector.core.results import Result
from detector.decision.aggregation import PictureScore
from detector.decision.scoring import FaceScore, Observation
from detector.faces.cropping import FaceCrop
from detector.inference.saliency import SaliencyMap


@dataclass(frozen=True)
class Analysis:
    """The per-face lists are parallel to `result["faces"]`. A clip has its images in `moments` instead."""

    result: Result
    photo: Image.Image | None = None  # A preview, if maps were requested.
    crops: list[FaceCrop] = field(default_factory=list)
    maps: list[dict[str, SaliencyMap]] = field(default_factory=list)  # A shared scene view has none.
    top_contributors: list[str] = field(default_factory=list)
    moments: list["FrameAnalysis"] = field(default_factory=list)
    observations: list[Observation] = field(default_factory=list)
    face_scores: list[FaceScore] = field(default_factory=list)
    picture: PictureScore | None = None

    @property
    def top_frames(self) -> list["FrameAnalysis"]:
        """A clip's highest-scoring frames, those of the leading track first."""
        tracks, leading = self.result["faces"], (self.result["leading_face"] or 1) - 1
        times = [time for track in (*tracks[leading : leading + 1], *tracks) for time in track["telling"]]
        by_time = {frame.time: frame for frame in self.moments}
        return [by_time[time] for time in dict.fromkeys(times)] or self.moments[:1]


@dataclass(frozen=True)
class FrameAnalysis:
    """One sampled frame of a clip. Its faces have that frame's boxes and scores, and their track's verdict."""

    time: float
    numbers: list[int]  # Each face's track, counted from 1.
    still: Analysis
