"""The deletion test of saliency maps: the decrease in a fake's logit when a map's top 20% of cells are blurred."""

from dataclasses import replace

import cv2
import numpy as np
from PIL import Image

from detector.explain.scorecam import compute_score_cam
from detector.faces.cropping import FaceCrop
from detector.inference.predictor import Predictor
from detector.inference.saliency import SaliencyMap
from detector.media.edits import blur
from detector.media.labelled import Example
from train.data.hashing import sample_balanced
from train.data.parallel import map_distributed
from train.evaluation.studies.context import StudyContext

TOP_SHARE = 0.2
BLUR_RADIUS = 0.04  # Of the crop's side.


def blur_top_cells(crop: FaceCrop, saliency: SaliencyMap) -> FaceCrop:
    left, top, right, bottom = (round(edge) for edge in crop.get_window(saliency.view))
    is_top = np.zeros(saliency.grid.size, np.uint8)
    is_top[np.argsort(-saliency.grid, axis=None)[: round(TOP_SHARE * saliency.grid.size)]] = 255
    cells = Image.fromarray(is_top.reshape(saliency.grid.shape))
    mask = Image.new("L", crop.image.size)
    mask.paste(cells.resize((right - left, bottom - top), Image.Resampling.BILINEAR), (left, top))
    blurred = blur(crop.image, BLUR_RADIUS * (right - left))
    return replace(crop, image=Image.composite(blurred, crop.image, mask))


def measure_logit_drops(
    predictor: Predictor, crop: FaceCrop, member: str, seed: int, channel_count: int
) -> dict[str, float]:
    (prediction,) = predictor.predict([crop], [member], maps=True)
    saliency = prediction.maps[member]
    axis = np.linspace(-1, 1, len(saliency.grid)) ** 2
    grids = {
        "instant": saliency.grid,
        "random": np.random.default_rng(seed).random(saliency.grid.shape),
        "centre": -np.add.outer(axis, axis),
    }
    if channel_count:
        full_size = compute_score_cam(predictor, crop, member, channel_count).grid
        grids["score_cam"] = cv2.resize(full_size, saliency.grid.shape, interpolation=cv2.INTER_AREA)
    after = predictor.predict(
        [blur_top_cells(crop, SaliencyMap(grid, saliency.view)) for grid in grids.values()], [member]
    )
    return {name: prediction.logits[member] - one.logits[member] for name, one in zip(grids, after, strict=True)}


def _select_true_positives(context: StudyContext, count: int) -> list[Example]:
    results = context.primary_results
    has_face = np.array([bool(result["faces"]) for result in results.results])
    return sample_balanced(results.select_rows(results.is_correct & has_face & (results.labels == 1)).examples, count)


def run_deletion_test(context: StudyContext) -> dict:
    """Return each member's mean logit drops on true positives. Score-CAM is slow, so it runs on every fourth."""
    detector = context.detector
    if not (examples := _select_true_positives(context, context.sample_count // 2)):
        return {}

    def measure_example(item: tuple[int, Example]) -> dict[str, dict[str, float]]:
        index, crop = item[0], detector.analyze_with_maps(item[1].read_photo(), maps=False).crops[0]
        channel_count = 0 if index % 4 else context.channel_count
        return {
            name: measure_logit_drops(detector.predictor, crop, name, index, channel_count)
            for name in detector.manifest.get_scoring_members("full")
        }

    rows = map_distributed(measure_example, list(enumerate(examples)), "Deletion test")
    means = {
        member: {kind: float(np.mean([row[member][kind] for row in rows if kind in row[member]])) for kind in kinds}
        for member, kinds in rows[0].items()
    }
    return {"pictures": len(rows), "drops": means}


def run_shown_map_test(context: StudyContext) -> dict:
    """Test only the map that a result opens with: that of the leading face's top contributor."""

    def measure_example(item: tuple[int, Example]) -> tuple[str, dict[str, float]]:
        analysis = context.detector.analyze_with_maps(item[1].read_photo(), maps=False)
        index = (analysis.result["leading_face"] or 1) - 1
        member = analysis.top_contributors[index]
        return member, measure_logit_drops(context.detector.predictor, analysis.crops[index], member, item[0], 0)

    examples = _select_true_positives(context, context.sample_count)
    if not (rows := map_distributed(measure_example, list(enumerate(examples)), "Deletion test of shown maps")):
        return {}
    groups = {"all": [drops for _, drops in rows]}
    for member, drops in rows:
        groups.setdefault(member, []).append(drops)
    means = {
        name: {kind: float(np.mean([drops[kind] for drops in group])) for kind in group[0]}
        | {"above_centre": float(np.mean([drops["instant"] > drops["centre"] for drops in group])), "count": len(group)}
        for name, group in groups.items()
    }
    return {"pictures": len(rows), "drops": means}
