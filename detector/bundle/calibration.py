"""The calibration that maps members' raw logits to scores and verdicts. Thresholds are in log odds."""

from collections.abc import Mapping
from typing import Literal

from pydantic import Field

from detector.core.results import ForgeryType, Mode
from detector.core.spec import Spec
from detector.faces.quality import QualityLimits

# A set of members with its own calibration: for a face in either mode or in a clip, or for a whole picture.
Task = Literal["full", "fast", "clip", "picture", "fast_picture"]
PICTURE_TASKS: dict[Mode, Task] = {"full": "picture", "fast": "fast_picture"}


class LinearCombination(Spec):
    weights: dict[str, float]
    bias: float

    def compute_logit(self, member_logits: Mapping[str, float]) -> float:
        return self.bias + sum(weight * member_logits[name] for name, weight in self.weights.items())


class Stacker(Spec):
    """A logistic regression on members' logits for one forgery type, with the face quality that it requires."""

    combination: LinearCombination = Field(alias="mix")
    limits: QualityLimits = QualityLimits()


class OperatingPoint(Spec):
    """A candidate for `fake_above`, with its rates on validation data."""

    false_positive_rate: float = Field(alias="false_alarms")
    recall: float = Field(alias="caught")
    fake_above: float


class Decision(Spec):
    stackers: dict[ForgeryType, Stacker] = Field(alias="specialists")
    real_below: float = Field(le=0)
    fake_above: float = Field(gt=0)
    multi_face_penalty: float = Field(ge=0, alias="crowd_step")  # Times ln(1 / area share), added to `fake_above`.
    points: tuple[OperatingPoint, ...] = ()


class ClipRule(Spec):
    """Thresholds on a track's weighted logit x. Its score is sigmoid(slope · (x - logit_offset))."""

    margin: float = Field(ge=0)  # Subtracted from the mean of a window of frames.
    real_below: float
    fake_above: float
    multi_face_penalty: float = Field(ge=0, alias="crowd_step")
    logit_offset: float = Field(0, alias="even")
    slope: float = Field(1, gt=0)

    def calibrate_logit(self, weighted_logit: float) -> float:
        return self.slope * (weighted_logit - self.logit_offset)

    def shift_thresholds(self, old: Decision, new: Decision) -> "ClipRule":
        """Move each threshold as that for single frames moved from `old` to `new`, but not across a score of 0.5."""
        real_below = self.real_below + (new.real_below - old.real_below)
        fake_above = self.fake_above + (new.fake_above - old.fake_above)
        thresholds = {
            "real_below": min(real_below, max(self.real_below, self.logit_offset)),
            "fake_above": max(fake_above, min(self.fake_above, self.logit_offset)),
        }
        return self.model_copy(update=thresholds)


class Calibration(Spec):
    members: dict[str, LinearCombination]
    modes: dict[Task, Decision]
    clips: ClipRule | None = None

    def get_frame_task(self, mode: Mode) -> Task:
        """Bundles of formats 1 and 2 run their `fast` members on every clip."""
        return "clip" if mode == "full" and "clip" in self.modes else "fast"

    def get_frame_decision(self, mode: Mode) -> Decision:
        return self.modes[self.get_frame_task(mode)]

    def get_clip_rule(self, mode: Mode) -> ClipRule:
        """Return the rule that was fitted on clips in mode `full`, or else the thresholds for single frames."""
        decision = self.get_frame_decision(mode)
        if self.clips:
            return self.clips.shift_thresholds(self.get_frame_decision("full"), decision)
        thresholds = {name: getattr(decision, name) for name in ("real_below", "fake_above", "multi_face_penalty")}
        return ClipRule(margin=decision.fake_above, **thresholds)
