"""Writes an evaluation as JSON, and as Markdown with plots."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from train.evaluation.markdown import escape_markdown, format_metrics, format_number, format_table
from train.evaluation.plots import create_plots


def write_report(report: dict, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "report.json").write_text(json.dumps(report, indent=1), encoding="utf-8")
    parts = [*_format_main_metrics(report), *_format_studies(report)]
    for name, figure in create_plots(report):
        figure.savefig(directory / f"{name}.png", dpi=90)
        parts.append(f"![{name}]({name}.png)")
    (directory / "report.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _format_grid(heading: str, rows: Mapping[str, Mapping[str, float | None]]) -> str:
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    return format_table(
        (heading, *columns),
        ((name, *(format_number(row.get(column)) for column in columns)) for name, row in rows.items()),
    )


def _format_main_metrics(report: dict) -> Iterator[str]:
    yield f"# Evaluation of {escape_markdown(report['model'])}"
    yield "Brackets hold 95% intervals that count each group once. A picture with no face found scores 0.5."
    yield format_metrics(
        "Data", {f"{name}, {mode}": split for mode in ("full", "fast") for name, split in report[mode].items()}
    )
    if report["opposite"]:
        yield "Verdicts that a perturbation flipped between `likely_real` and `likely_fake`:"
        yield format_table(("Data", "Share"), ((name, f"{share:.1%}") for name, share in report["opposite"].items()))
    if clips := {name: split for name, split in report["full"].items() if "frame_auroc" in split}:
        yield "## AUROC by video and by frame"
        yield _format_grid(
            "Data", {name: {"video": one["auroc"], "frame": one["frame_auroc"]} for name, one in clips.items()}
        )
    ranked = {name: split for name, split in report["full"].items() if split["auroc"] is not None}
    if ranked:
        yield "## AUROC by member\n\n`ensemble` is the paper's vote. Calibration error weighs the classes equally."
        extras = {
            name: {"all": split["auroc"], "calibration error": split["calibration_error"]}
            for name, split in ranked.items()
        }
        yield _format_grid("Data", {name: split["members"] | extras[name] for name, split in ranked.items()})
    for name, split in report["full"].items():
        yield f"## {escape_markdown(name)}"
        if rows := split.get("trade_off"):
            yield "ROC points, by score alone. `python -m train threshold` moves the threshold."
            cells = ((f"{row['false_alarms']:.2%}", f"{row['caught']:.1%}", row["score"]) for row in rows)
            yield format_table(("Real called fake, at most", "Fake called fake", "Score above"), cells)
        yield from (format_metrics(key[3:].title(), groups) for key, groups in split.items() if key.startswith("by_"))


def _format_studies(report: dict) -> Iterator[str]:
    if study := report.get("recovery"):
        yield (
            f"## Face recovery\n\nOn {study['pictures']} degraded pictures no face is found in "
            f"{study['missed_without']:.1%} without recovery, and in {study['missed_with']:.1%} with it."
        )
    for name, title in (("deletion", "Maps"), ("shown", "The map that is shown")):
        if study := report.get(name):
            yield f"## {title}\n\nMean logit drop on {study['pictures']} true positives, with a map's top 20% blurred."
            yield _format_grid("Member", study["drops"])
    if study := report.get("ablations"):
        yield "## WAVIE's ablations\n\nAUROC after the same short run on plain training faces."
        yield _format_grid("Variant", study)
    yield "## Plots"
