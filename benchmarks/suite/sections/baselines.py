"""Baseline networks: the PRM paper's timing table, and commonly installed counters."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from headtally.evaluate.metrics import Prediction, score_predictions
from headtally.models.baselines.cpcnn import CPCNNSettings

from ..context import NANO_MODEL, BenchmarkContext
from ..networks import prepare_paper_mix
from ..results import Check, Row, Table, Timing, check_target
from ..stock import prepare_pytorch
from ..timing import (
    BenchmarkCase,
    build_timing_row,
    compute_speedup,
    count_pixels,
    time_interleaved,
)

# Each network's name here, and its published MAE and RMSE on Part A test.
_PAPER_NETWORKS: dict[str, tuple[str, float | None, float | None]] = {
    "csrnet": ("CSRNet", 68.2, 115.0),
    "cp-cnn": ("CP-CNN (approximate)", 73.6, 106.4),
    "zoomcount": ("ZoomCount (approximate)", None, None),
    "cc-2p": ("CC-2P (approximate)", None, 86.2),
    "prm": ("PRM (our widths)", None, 79.8),
    "hanet": ("HANet", 54.9, None),
}
_MIN_SPEEDUPS = {"hanet-lite": 200, NANO_MODEL: 250}
_MIN_COMMAND_SPEEDUP = 100
_SAMPLE_REPEATS = 16
_SAME_IMAGES_NOTE = "the same images"
_CLAIM_LABELS = {True: "holds", False: "does not hold"}
_COMMAND_LABEL = "`headtally count` with its start-up"


def time_paper_baselines(context: BenchmarkContext) -> Iterator[Table | Check]:
    slow_images, fast_images = context.sample_slow_images("paper"), context.sample_images("lite")
    entries = [
        (name, _create_eager_case(context, name, label, slow_images))
        for name, (label, _, _) in _PAPER_NETWORKS.items()
    ]
    # A trained model counts the whole split, so that its row has measured errors.
    papers = ("prm", "hanet") if context.plan.include_slow_builds else ()
    for name in dict.fromkeys((*papers, *context.list_trained_models())):
        label, is_sampled = f"{name} through headtally", not context.is_trained(name)
        # A small sample would leave the workers of `count_many` idle.
        case = context.create_library_case(
            name,
            label,
            slow_images if is_sampled else fast_images,
            one_by_one=is_sampled and slow_images != fast_images,
        )
        if name == "prm" and is_sampled:
            case = replace(
                case, prepare=lambda: prepare_paper_mix(context.get_model("prm").create_counter())
            )
        entries.append((name, case))
    timings = time_interleaved(
        [case for _, case in entries], context.warm_up[:1], context.plan.repeats - 1
    )
    rows = [
        _build_paper_row(context, name, timing, case.images)
        for (name, case), timing in zip(entries, timings, strict=True)
    ]
    note = (
        f"The {len(context.part_a)} Part A test images, from file to count, over all "
        f"{context.plan.repeats} passes. The first six "
        "rows are eager PyTorch in FP32 (TF32 convolutions on a recent GPU), "
        "with an image's patches in batches. Where images "
        "were sampled, T_total and T_avg are scaled by pixels. Untrained patch networks run at the "
        f"paper's mix of classes. CP-CNN's window moves by {CPCNNSettings().window_stride} pixels, "
        "its fastest case. Published errors are the authors', with their weights; measured ones "
        "are ours."
    )
    baseline_timings = {
        name: timing
        for (name, _), timing in zip(entries[: len(_PAPER_NETWORKS)], timings, strict=False)
    }
    claim = check_target(
        "The PRM paper's claim to be the fastest: speed-up over CSRNet, both in eager PyTorch",
        compute_speedup(baseline_timings["prm"], baseline_timings["csrnet"]),
        "at least",
        1,
        "the widths inside PRM's units and heads are our choice",
    )
    if claim.met is not None:
        note += (
            f" The paper's claim, that its network is the fastest, "
            f"**{_CLAIM_LABELS[claim.met]}** here "
            "against CSRNet, the one exact baseline."
        )
    yield Table("The PRM paper's timing table", note, rows, timings)
    yield claim


def time_installable_baselines(context: BenchmarkContext) -> Iterator[Table | Check]:
    slow_images, fast_images = (
        context.sample_slow_images("installed"),
        context.sample_images("lite"),
    )
    cases = [_create_eager_case(context, "csrnet", "CSRNet, eager PyTorch", slow_images)]
    if context.plan.include_slow_cases:
        cases.append(
            _create_eager_case(context, "dm-count", "DM-Count, eager PyTorch", slow_images)
        )
    is_sampled = slow_images != fast_images
    scaled_note = f"CSRNet sampled: {len(slow_images)} of these, scaled by pixels"
    basis = scaled_note if is_sampled else _SAME_IMAGES_NOTE
    targets: dict[str, tuple[float, str]] = {}  # by case name
    for name, bound in _MIN_SPEEDUPS.items():
        label, is_trained = f"{name}, {len(fast_images)} images", context.is_trained(name)
        weights_note = "" if is_trained else "; random weights, and no verifier"
        cases.append(context.create_library_case(name, label, fast_images))
        targets[label] = bound, basis + weights_note
        if is_trained:
            label = f"{_COMMAND_LABEL}, {label}"
            cases.append(context.create_command_case(name, label, fast_images))
            targets[label] = _MIN_COMMAND_SPEEDUP, basis
        # One pass over the sample would leave the workers of `count_many` idle.
        if is_sampled:
            label = f"{name}, CSRNet's images {_SAMPLE_REPEATS} times over"
            cases.append(context.create_library_case(name, label, slow_images * _SAMPLE_REPEATS))
            targets[label] = bound, _SAME_IMAGES_NOTE + weights_note
    timings = time_interleaved(cases, context.warm_up[:1], context.plan.repeats)
    csrnet = timings[0]
    rows = [
        build_timing_row(t) | {"Speed-up over CSRNet": compute_speedup(t, csrnet)} for t in timings
    ]
    note = (
        f"From file to count, on {context.describe_images(slow_images)}. Against a row with other "
        "images, CSRNet's time is scaled by pixels. A baseline has random weights, and its "
        "start-up is left out."
    )
    yield Table("Against CSRNet in eager PyTorch", note, rows, timings)
    for timing in timings:
        for first in (True, False) if timing.name in targets else ():
            yield check_target(
                f"{timing.name}, {'first pass' if first else 'warm'}: speed-up over CSRNet",
                compute_speedup(timing, csrnet, first),
                "at least",
                *targets[timing.name],
            )


def _create_eager_case(
    context: BenchmarkContext, name: str, label: str, images: Sequence[Path]
) -> BenchmarkCase:
    # PRM's routing needs the runtime, and the paper's speed depends on batches.
    if name == "prm":
        return BenchmarkCase(
            label,
            "default",
            lambda: prepare_paper_mix(context.create_pytorch_counter(name)),
            images,
        )
    return BenchmarkCase(
        label, "default", lambda: prepare_pytorch(context.get_network(name)), images
    )


def _build_paper_row(
    context: BenchmarkContext, name: str, timing: Timing, images: Sequence[Path]
) -> Row:
    if timing.error:
        return build_timing_row(timing)
    is_whole_split = len(images) == len(context.part_a)
    factor = count_pixels(sample.image for sample in context.part_a) / timing.pixels
    _, mae, rmse = _PAPER_NETWORKS[name] if timing.kind != "ours" else ("", None, None)
    row: Row = {
        "Case": timing.name,
        "Precision": timing.precision,
        "Images": timing.pictures if is_whole_split else f"{timing.pictures}, sampled",
        "T_total, s": timing.get_overall_spread(factor),
        "T_avg, ms": 1000 * timing.get_overall_spread(factor).median / len(context.part_a),
        "Parameters, M": context.count_parameters(name) / 1e6,
        "Published MAE": mae,
        "Published RMSE": rmse,
    }
    if is_whole_split and context.is_trained(name):
        scores = score_predictions(list(map(Prediction, context.part_a, timing.counts)))
        row |= {"Measured MAE": scores.mae, "Measured RMSE": scores.rmse}
    return row
