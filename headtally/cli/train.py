"""`headtally train`."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from headtally.cli.evaluate import FoldsOption, print_scores, read_dataset
from headtally.cli.terminal import create_progress_bar, track_progress
from headtally.errors import require_extra

if TYPE_CHECKING:
    from headtally.train.loop import StepCallback, TrainingResult
    from headtally.train.trainer import TrainingProgress

_LOG_INTERVAL_SECONDS = 30

log = logging.getLogger(__name__)


def train(
    data: Annotated[
        Path, typer.Argument(help="Labelled images. With --teacher, unlabelled frames or a video.")
    ],
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|DIR", help="A network or model directory. By default, the recipe's."
        ),
    ] = None,
    teacher: Annotated[
        str | None,
        typer.Option(metavar="NAME|DIR", help="A better model, which labels the frames."),
    ] = None,
    frames: Annotated[
        int | None, typer.Option(help="The most frames that --teacher takes. By default 100.")
    ] = None,
    recipe: Annotated[
        Path | None, typer.Option(help="A TOML file. By default, five minutes of fine-tuning.")
    ] = None,
    output: Annotated[Path, typer.Option(help="The model directory to write.")] = Path(
        "runs/model"
    ),
    minutes: Annotated[float | None, typer.Option(help="Stop training after this long.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the checkpoint.")] = False,
    pretrained: Annotated[bool, typer.Option(help="Without it, start from random weights.")] = True,
    folds: FoldsOption = None,
    precision: Annotated[
        Literal["auto", "fp32"],
        typer.Option(help="auto also calibrates FP16 and INT8 graphs; fp32 ends sooner."),
    ] = "auto",
) -> None:
    """Train or fine-tune a model, and export it."""
    with require_extra("train"):
        from headtally.evaluate.trials import build_fold_datasets, run_trials, summarise_trials
        from headtally.train import loop
        from headtally.train.distributed import init_distributed
        from headtally.train.labelling.teacher import open_teacher_dataset
        from headtally.train.plan import plan_run
        from headtally.train.run_directory import check_no_previous_run, lock_output_directory

    if not resume:
        check_no_previous_run(output)
    with init_distributed() as distributed, ExitStack() as stack:
        if not distributed.is_main_process:
            logging.getLogger("headtally").setLevel(logging.ERROR)
        resumed = output if resume else None
        plan = plan_run(recipe, model, minutes, folds, pretrained, resumed, teacher, frames)
        if plan.labelling.teacher:
            with lock_output_directory(output) if distributed.is_main_process else nullcontext():
                dataset = stack.enter_context(
                    open_teacher_dataset(data, plan.labelling, output, track_progress)
                )
        else:
            dataset = read_dataset(data)
        for directory, fold_dataset in build_fold_datasets(dataset, output, plan.folds).items():
            with _show_progress(distributed.is_main_process) as on_step:
                result = loop.train_model(
                    fold_dataset, plan, directory, distributed, resume, on_step, precision
                )
            if result:
                _print_result(result, plan.model, directory, dataset.teacher)
    if plan.folds and distributed.is_main_process:
        trials = run_trials(dataset, str(output), "test", plan.folds)
        print_scores(summarise_trials(trials))


def _print_result(
    result: TrainingResult, initial_model: str, directory: Path, teacher: str
) -> None:
    image_count = len(result.after.images)
    if teacher:
        print(f"agreement with the teacher, {teacher}, on {image_count} model-labelled frames")
        print("(the mean absolute difference between the counts; both may be wrong)")
        comparison = "closer to the teacher"
        remedy = "use more frames, or train longer"
    else:
        print(f"validation MAE on {image_count} images (not a test score)")
        comparison = "better"
        remedy = "check the labels with `headtally inspect`, label more frames, or train longer"
    if result.before:
        print(f"  before  {result.before}")
    caveat = "; optimistic, as these images selected it" * result.is_selected_by_validation
    print(f"  after   {result.after}{caveat}")
    print(f"the new model is from step {result.step} of {result.last_step}")
    verdict = f"the new model is not clearly {comparison} than {initial_model}"
    if result.improved:
        print(f"wrote {directory}; count, compile and watch take it as their model")
    elif result.replaced:
        print(f"wrote {directory}, but {verdict}: test both before you switch")
    else:
        print(f"{verdict}, which is unchanged")
    if not result.improved:
        print(remedy)
    sys.stdout.flush()


@contextmanager
def _show_progress(is_main_process: bool) -> Iterator[StepCallback]:
    """Show a progress bar on a terminal, and periodic log lines elsewhere."""
    bar, last_log_time = create_progress_bar(), time.monotonic()
    bar.disable |= not is_main_process
    task = bar.add_task("starting", total=1)

    def on_step(progress: TrainingProgress, fraction: float, loss: float) -> None:
        nonlocal last_log_time
        description = f"step {progress.step}, loss {loss:.1f}"
        bar.update(task, completed=fraction, description=description)
        if bar.disable and time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
            remaining = timedelta(seconds=round(progress.seconds * (1 / fraction - 1)))
            log.info("%s: %.0f%% done, %s left", description, 100 * fraction, remaining)
            last_log_time = time.monotonic()

    try:
        with bar:
            yield on_step
    except KeyboardInterrupt:
        log.info("stopped; the same command with --resume continues from the last checkpoint")
        raise
