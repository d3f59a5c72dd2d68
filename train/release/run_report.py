"""Writes what a `retrain` run did: its gate table, the mistakes that it fixed, and the largest score changes."""

import json
from pathlib import Path

import numpy as np

from detector.media.labelled import CLASS_NAMES
from train.evaluation.comparison import Comparison, format_comparisons
from train.evaluation.markdown import format_number, format_table
from train.evaluation.metrics import compute_auroc
from train.evaluation.per_picture import format_result, write_gallery
from train.release.retrain import VALIDATION, RetrainResult


def write_run_report(result: RetrainResult, directory: Path) -> str:
    """Return the text of report.md."""
    comparisons = result.comparisons
    mistakes = {name: count_fixed_mistakes(one) for name, one in comparisons.items() if name != VALIDATION}
    parts = ["The gate passed." if result.candidate else "The gate refused, and no bundle was written."]
    parts += result.problems
    if comparisons:
        rows = ((name, *counts.values()) for name, counts in mistakes.items())
        headings = ("Mistakes in", "Flagged", "Flagged, now correct", "Imported", "Imported, now correct")
        parts = [format_comparisons(comparisons), format_table(headings, rows), _format_members(result), *parts]
        _write_score_changes(comparisons, directory / "moved.html")
    summary = {
        "passed": result.candidate is not None,
        "version": result.candidate and result.candidate.manifest.version,
        "problems": result.problems,
        "updated_members": result.updated_members,
        "mistakes": mistakes,
        "metrics": {
            name: {"before": one.before.create_summary(), "after": one.after.create_summary()}
            for name, one in comparisons.items()
        },
    }
    (directory / "report.json").write_text(json.dumps(summary, indent=1), encoding="utf-8")
    (directory / "report.md").write_text((text := "\n\n".join(parts)) + "\n", encoding="utf-8")
    return text


def count_fixed_mistakes(comparison: Comparison) -> dict[str, int]:
    """A mistake is any verdict but the label's, except `no_face` for a real picture."""
    was_wrong, is_wrong = (
        ~(one.is_correct | (one.has_verdict("no_face") & (one.labels == 0)))
        for one in (comparison.before, comparison.after)
    )
    is_flag = np.array([example.columns["origin"] == "flag" for example in comparison.before.examples])
    return {
        key: int(mask.sum())
        for origin, rows in (("flagged", is_flag & was_wrong), ("imported", ~is_flag & was_wrong))
        for key, mask in ((origin, rows), (f"{origin}_fixed", rows & ~is_wrong))
    }


def _format_members(result: RetrainResult) -> str:
    def format_change(member: str, comparison: Comparison) -> str:
        pairs = ((one.labels, one.member_scores.get(member)) for one in (comparison.before, comparison.after))
        return " to ".join(
            format_number(None if scores is None else compute_auroc(labels, scores)) for labels, scores in pairs
        )

    measured = {name for one in result.comparisons.values() for name in one.before.member_scores}  # In mode `full`.
    names = (name for name in result.updated_members if name in measured)
    rows = ((name, *(format_change(name, one) for one in result.comparisons.values())) for name in names)
    return format_table(("AUROC of", *result.comparisons), rows)


def _write_score_changes(comparisons: dict[str, Comparison], path: Path) -> None:
    sections = {}
    for name, comparison in comparisons.items():
        before, after = comparison.before, comparison.after
        gains = (after.scores - before.scores) * (2 * before.labels - 1)
        for title, changes in (("towards the label", gains), ("away from the label", -gains)):
            sections[f"{name}: {title}"] = [
                (
                    before.examples[row],
                    f"{CLASS_NAMES[before.labels[row]]}: "
                    f"{format_result(before.results[row])} → {format_result(after.results[row])}",
                )
                for row in np.argsort(-changes)
                if changes[row] > 0
            ]
    introduction = "Each caption gives the label, then the result before and after. The largest changes come first."
    write_gallery("Scores that moved most", introduction, sections, path)
