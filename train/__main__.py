"""`python -m train`: the argument parser. A handler is imported only when its command runs."""

import sys
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name

from detector.cli import run_command

CONDITIONS = ("reshared", "greyscale", "phone", "tilted", "degraded")
STUDIES = ("recovery", "drift", "deletion", "shown", "embeddings", "ablations")
WORKING_BUNDLE = "runs/bundle"
MODEL_HELP = "a directory or Hub id (default: FACETELL_MODEL, or the shipped bundle)"
DEFAULT_HELP = " (default: %(default)s)"
HANDLERS = {
    **dict.fromkeys(("wavie", "ensemble", "calibrate"), "fit:fit_bundle"),
    "threshold": "fit:select_threshold",
    "evaluate": "evaluate:evaluate_models",
    "retrain": "release:retrain_model",
    "publish": "release:publish_model",
    "deploy": "release:deploy_app",
    "download": "data:download_data",
    "prepare": "data:prepare_videos",
    "swap": "data:preview_swap",
    "degradations": "data:preview_degradations",
}


class _StoreOnce(Action):
    """Rejects a repeated option, which argparse would silently overwrite."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, values: object, option: str | None = None) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"{option} can be given only once")
        setattr(namespace, self.dest, values)


def _parse_count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _parse_label(text: str) -> tuple[str, str]:
    value, _, name = text.rpartition("=")
    if not value or name not in ("real", "fake"):
        raise ArgumentTypeError(f"{text!r} is not like 0=real or 1=fake")
    return value, name


def _add_dataset_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("parquet data sets")
    group.add_argument("--max-rows", type=_parse_count, metavar="N", help="stream at most N rows of each split")
    group.add_argument("--config", help="the data set's configuration, if it has several")
    group.add_argument("--image-column", metavar="NAME", help="default: image")
    group.add_argument("--label-column", metavar="NAME", help="default: label")
    group.add_argument("--source-column", metavar="NAME", help="such as the generator, for balancing and reports")
    group.add_argument("--group-column", metavar="NAME", help="such as the video; a group never crosses splits")
    group.add_argument("--kind", choices=("swap", "edit", "video", "generated"), help="of the fakes (default: unknown)")
    group.add_argument(
        "--labels", nargs="+", action="extend", type=_parse_label, metavar="VALUE=CLASS", help="such as 0=fake 1=real"
    )


def _build_parser() -> ArgumentParser:
    parser = ArgumentParser("python -m train", description="Trains, evaluates and publishes Facetell bundles.")
    commands = parser.add_subparsers(dest="command", required=True)
    recipe = ArgumentParser(add_help=False)
    recipe.add_argument("--recipe", default="default", help="default, shipped, paper, full, probes or a TOML file")
    recipe.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override the recipe, in TOML")
    recipe.add_argument("--cache", type=Path, help="features and checkpoints (default: FACETELL_HOME/cache)")
    _add_dataset_options(recipe)
    data = ArgumentParser(add_help=False, parents=[recipe])
    data.add_argument(
        "--data",
        required=True,
        nargs="+",
        action="extend",
        help="directories or Hub datasets: imagefolders, real/ and fake/, clips or parquet",
    )

    download = commands.add_parser("download", help="fetch the public training data from GitHub; resumable")
    download.add_argument("--out", type=Path, required=True)
    download.add_argument("--limit", type=_parse_count, metavar="N", help="N files, spread over splits and sources")

    prepare = commands.add_parser("prepare", help="turn videos and pictures into a training directory")
    prepare.add_argument("sources", nargs="+", metavar="DIR[=WEIGHT]")
    prepare.add_argument("--out", type=Path, required=True)
    prepare.add_argument("--sampling", choices=("balanced", "ensemble", "wavie"), default="balanced")
    prepare.add_argument("--frames", type=int, default=8, help="per video, unless sampling as WAVIE" + DEFAULT_HELP)
    prepare.add_argument("--real-fps", type=float, default=1, help="when sampling as WAVIE" + DEFAULT_HELP)
    prepare.add_argument("--fake-fps", type=float, default=4, help="when sampling as WAVIE" + DEFAULT_HELP)

    for name, text in (
        ("wavie", "train the members that read frozen features, WAVIE among them, then calibrate"),
        ("ensemble", "train the members with an adapter, the three streams, then calibrate"),
        ("calibrate", "fit a bundle's scores and thresholds on validation"),
    ):
        command = commands.add_parser(name, parents=[data], help=text)
        command.add_argument("--out", type=Path, default=WORKING_BUNDLE, help="the bundle's directory" + DEFAULT_HELP)
        if name != "calibrate":
            command.add_argument("--only", nargs="+", default=[], metavar="MEMBER", help="leave the others as they are")
            command.add_argument(
                "--start", action=_StoreOnce, metavar="BUNDLE", help="continue its members of the same name"
            )

    evaluate = commands.add_parser("evaluate", parents=[data], help="measure a bundle and write a report")
    evaluate.add_argument("--model", action="append", default=[], help=f"{MODEL_HELP}; give two to compare them")
    evaluate.add_argument(
        "--conditions",
        nargs="*",
        choices=CONDITIONS,
        default=CONDITIONS[:2],
        help="perturbations of the first split (default: reshared greyscale)",
    )
    evaluate.add_argument("--out", type=Path, default="runs/report", help="the report's directory" + DEFAULT_HELP)
    evaluate.add_argument(
        "--studies", nargs="*", choices=STUDIES, default=STUDIES, help="default: all; give none to skip"
    )
    evaluate.add_argument(
        "--limit", type=_parse_count, metavar="N", help="measure a seeded sample of N files from each split"
    )
    evaluate.add_argument("--sample", type=int, default=64, help="pictures for the slow studies" + DEFAULT_HELP)
    evaluate.add_argument("--channels", type=int, default=32, help="Score-CAM's channels; 0 skips it" + DEFAULT_HELP)
    evaluate.add_argument("--record", action="store_true", help="write the figures into the --model directory")

    threshold = commands.add_parser("threshold", help="list the operating points, or choose one")
    threshold.add_argument("--model", action=_StoreOnce, help=MODEL_HELP)
    threshold.add_argument("--false-alarms", type=float, metavar="SHARE", help="a row of the table")
    threshold.add_argument("--out", type=Path, help="where to write the bundle with that threshold")

    retrain = commands.add_parser("retrain", parents=[recipe], help="learn from feedback; exit 3 if the gate refuses")
    retrain.add_argument(
        "--replay",
        nargs="+",
        action="extend",
        metavar="DATA",
        help="data to replay and to gate on (default: a subset of `download`)",
    )
    retrain.add_argument("--out", type=Path, required=True)
    retrain.add_argument("--model", action=_StoreOnce, help=f"the bundle to continue: {MODEL_HELP}")
    retrain.add_argument("--streams", action="store_true", help="also continue the LoRA streams")

    publish = commands.add_parser("publish", help="push a bundle to a Hub model repository")
    publish.add_argument("bundle", type=Path)
    publish.add_argument("repo", metavar="OWNER/NAME")
    publish.add_argument("--public", action="store_true", help="create it public, or allow one that is")
    publish.add_argument("--unmeasured", action="store_true", help="allow a bundle with no recorded error rates")

    deploy = commands.add_parser("deploy", help="create or update a Space")
    deploy.add_argument("space", metavar="OWNER/NAME")
    deploy.add_argument("--hardware", help="such as zero-a10g or t4-small")
    deploy.add_argument("--model", action=_StoreOnce, metavar="ID@REVISION")
    deploy.add_argument("--feedback-repo", metavar="OWNER/NAME")
    deploy.add_argument("--moderators", metavar="NAME,NAME")

    swap = commands.add_parser("swap", help="synthesize a swap of a photo's largest face, as in training")
    swap.add_argument("photo", type=Path)
    swap.add_argument("--out", type=Path, default="swap.png")
    swap.add_argument("--forgery", choices=("redrawn", "blended"), default="redrawn")
    swap.add_argument("--seed", type=int, default=0)

    sheet = commands.add_parser("degradations", help="draw a contact sheet of the degradation engine")
    sheet.add_argument("photo", type=Path)
    sheet.add_argument("--out", type=Path, default="degradations.png")
    sheet.add_argument("--severity", type=float, default=0.7, help="of the single operations, 0 to 1" + DEFAULT_HELP)
    sheet.add_argument("--seed", type=int, default=0)
    return parser


def _dispatch_command(arguments: Namespace) -> int:
    return resolve_name(f"train.commands.{HANDLERS[arguments.command]}")(arguments) or 0


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_dispatch_command, _build_parser().parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
