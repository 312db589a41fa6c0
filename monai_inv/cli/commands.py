"""The commands and their options."""

import functools
import gc
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from monai_inv import __version__, audit
from monai_inv.batching.fingerprint import fingerprint
from monai_inv.cli.applying import apply_cases
from monai_inv.cli.cohort import run_cohort
from monai_inv.cli.demo import run_demo
from monai_inv.cli.finding import find_one_scan, find_scans
from monai_inv.cli.inverting import invert_cases, read_trace
from monai_inv.cli.messages import one_line
from monai_inv.cli.pipeline import LABEL_KEY, Pipeline
from monai_inv.cli.results import Results
from monai_inv.errors import MonaiInvError

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_FILE_OR_FOLDER = click.Path(exists=True, path_type=Path)
_FOLDER = click.Path(file_okay=False, path_type=Path)
_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code: 0 for success, 1 for an error or a failed case, 2 for wrong usage."""
    if arguments is None:  # the process is ours
        gc.freeze()  # or the collector spends most of a second on what torch and MONAI imported
    try:
        return commands.main(arguments, "monai-inv", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "monai-inv"
        click.echo(f"error: {error.format_message()} See `{command} --help`.", err=True)
        return error.exit_code
    except (MonaiInvError, OSError) as error:
        click.echo(f"error: {one_line(error)}", err=True)
        return 1
    except click.Abort:
        click.echo("error: interrupted. Finished results are kept; run the command again for the rest.", err=True)
        return _INTERRUPTED


def _options(*decorators: Callable) -> Callable:
    return lambda command: functools.reduce(lambda inner, outer: outer(inner), reversed(decorators), command)


_cohort_options = _options(
    click.option("--out", type=_FOLDER, required=True, help="The folder for the results."),
    click.option("--root", type=_FOLDER, help="Name each input by its path from this folder."),
    click.option("--workers", type=click.IntRange(1), default=1, metavar="N", help="How many cases run at once."),
    click.option("--overwrite", is_flag=True, help="Redo finished cases, and replace files from elsewhere."),
)
_key_options = _options(
    click.option("--key", help="The scan's key in a dictionary pipeline.  [default: image, or else its first key]"),
    click.option("--label-key", default=LABEL_KEY, help="The label's key. Without --label, it is passed over."),
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 100})
@click.version_option(__version__)
def commands() -> None:
    """Preprocess scans, and bring predictions from any tool back to their source grids.

    \b
      monai-inv apply pipeline.yaml scans/ --out preprocessed/
      (run a model on preprocessed/NAME.nii.gz, and save predictions/NAME.nii.gz)
      monai-inv invert predictions/ --traces preprocessed/ --out results/
    """


@commands.command()
@click.argument("config", metavar="PIPELINE", type=_FILE)
@click.argument("scans", metavar="SCAN...", type=_FILE_OR_FOLDER, nargs=-1, required=True)
@_cohort_options
@click.option("--label", type=_FILE_OR_FOLDER, help="One scan's label, or a folder of labels named as their scans.")
@_key_options
@click.option("--seed", type=int, default=0, help="For random transforms.")
def apply(
    config: Path,
    scans: tuple[Path, ...],
    out: Path,
    root: Path | None,
    workers: int,
    overwrite: bool,
    label: Path | None,
    key: str | None,
    label_key: str,
    seed: int,
) -> None:
    """Preprocess scans, and keep a trace of each.

    Writes OUT/NAME.nii.gz and OUT/NAME.trace.json for each SCAN, which is a file or a folder of them. Labels go to
    OUT/labels/. A rerun skips the cases that are up to date.

    PIPELINE is YAML or JSON in MONAI's bundle syntax: a list of `_target_` entries, or a config with `preprocessing`.
    It is code, so run only a file that you trust.
    """
    found = find_scans(scans, root, skipping=[out, label])
    labels = None
    if label and label.is_dir():
        labels = find_scans([label], None, skipping=[out])
    elif label:
        if len(found) > 1:
            raise click.UsageError(f"--label must be a folder for {len(found)} scans, got the file {label}.")
        labels = dict.fromkeys(found, label)
    pipeline = Pipeline(config, key, label_key, has_labels=label is not None)
    cases = apply_cases(pipeline, found, labels, seed)
    run_cohort(cases, Results(out, cases, fingerprint(("apply", pipeline, seed)).decode(), overwrite), workers)


@commands.command()
@click.argument("predictions", metavar="PRED...", type=_FILE_OR_FOLDER, nargs=-1, required=True)
@click.option("--traces", type=_FILE_OR_FOLDER, required=True, help="The folder that `apply` wrote, or one trace.")
@_cohort_options
@click.option(
    "--suffix", default="", show_default=False, help="What a prediction's name has after its scan's, such as _seg."
)
@click.option("--argmax", is_flag=True, help="Make labels of class scores.")
@click.option("--threshold", type=float, metavar="T", help="Make masks of where each channel is at least T.")
@click.option(
    "--mode",
    type=click.Choice(["nearest", "linear", "cubic", "label"]),
    help="The interpolation.  [default: nearest for whole numbers; linear for others, --argmax and --threshold]",
)
@click.option("--fill", type=float, help="For voxels that were cropped away.  [default: 0, or the lowest score]")
@click.option("--intensity", is_flag=True, help="Also undo intensity scaling, for a prediction that is an image.")
@click.option("--rescale", is_flag=True, help="Accept the same field of view at another resolution.")
@click.option("--ignore-affine", is_flag=True, help="Take the array as it is, wherever its header places it.")
def invert(
    predictions: tuple[Path, ...],
    traces: Path,
    out: Path,
    root: Path | None,
    workers: int,
    overwrite: bool,
    **options: Any,
) -> None:
    """Bring predictions back to their source grids.

    Each PRED is a file or a folder of them: a label map, or scores with the classes along the fourth axis.
    NAME.nii.gz is inverted along TRACES/NAME.trace.json, and written to OUT/NAME.nii.gz with its source's header.
    The source files are not needed. A rerun skips the cases that are up to date.
    """
    if sum([options["argmax"], options["threshold"] is not None, options["mode"] == "label"]) > 1:
        raise click.UsageError("Choose one of --argmax, --threshold and --mode label.")
    cases = invert_cases(find_scans(predictions, root, skipping=[out]), traces, **options)
    settings = fingerprint(("invert", sorted(options.items()))).decode()
    run_cohort(cases, Results(out, cases, settings, overwrite), workers)


@commands.command()
@click.argument("trace", type=_FILE)
def show(trace: Path) -> None:
    """Print the steps in a trace."""
    click.echo(read_trace(trace))


@commands.command()
@click.argument("config", metavar="PIPELINE", type=_FILE)
@click.argument("scan", type=_FILE_OR_FOLDER)
@click.option("--label", type=_FILE_OR_FOLDER, metavar="FILE", help="The scan's label.")
@_key_options
def check(config: Path, scan: Path, label: Path | None, key: str | None, label_key: str) -> None:
    """Audit each step of a pipeline on one scan.

    Prints whether each step inverts and keeps a true affine, and exits with 1 if any has a fault. PIPELINE is as
    for `apply`. Nothing is written.
    """
    pipeline = Pipeline(config, key, label_key, has_labels=label is not None)
    sample = pipeline.sample(find_one_scan(scan)[1], find_one_scan(label)[1] if label else None)
    report = audit.check(pipeline.transform, sample, labels=label_key if label else None)
    click.echo(report)
    if not report.ok:
        raise click.exceptions.Exit(1)


@commands.command()
@click.argument("scan", type=_FILE_OR_FOLDER, required=False)
@click.option("--out", type=_FOLDER, default="demo_output", help="The folder for the labels and the picture.")
def demo(scan: Path | None, out: Path) -> None:
    """Run the whole job on one scan, beside MONAI.

    It preprocesses, predicts with a tiny model, inverts to labels, and saves them with a picture.
    SCAN is any CT or MR, 3D or 2D. The default is the MNI152 brain template that nilearn installs.
    """
    run_demo(scan, out)
