"""The same network on headtally and on other runtimes."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from headtally import HeadtallyError
from headtally.backends.registry import BACKENDS, import_backend, is_gpu_backend
from headtally.evaluate.drift import measure_drift
from headtally.export.model_directory import CALIBRATION_IMAGE_COUNT
from headtally.methods import get_method
from headtally.modelcard import MAX_DRIFT
from headtally.models.prm import PRM
from headtally.models.prm_reference import count_patch_by_patch

from ..context import NANO_MODEL, BenchmarkContext, move_to_device
from ..machine import DEVICE, HAS_BF16
from ..networks import BenchmarkModel, prepare_counter
from ..plain_loop import build_file_counter
from ..plan import BenchmarkPlan
from ..results import Check, Table, Timing, check_target
from ..stock import StockExports, prepare_pytorch
from ..timing import (
    BenchmarkCase,
    build_timing_row,
    compute_speedup,
    find_fastest,
    time_interleaved,
)

HEADTALLY_CASE, EAGER_CASE, PATCH_LOOP_CASE = (
    "headtally",
    "Eager PyTorch",
    "Eager PyTorch, patch by patch",
)
NANO_CASE = f"{NANO_MODEL} through headtally"
_NO_VERIFY_SUFFIX = " --no-verify`"
_MIN_EAGER_SPEEDUPS = {"hanet": 5, "prm": 2}
_PATCH_IMAGE_SIZE = (512, 512)
_COMPILE_TIMEOUT = 300  # seconds for a `torch.compile` pass over changing shapes
_CALIBRATION_IMAGE_COUNTS = {
    "hanet": 2,
    "prm": 2,
    "hanet-lite": CALIBRATION_IMAGE_COUNT,
    "prm-lite": 8,
}

log = logging.getLogger(__name__)


def compare_runtimes(name: str, context: BenchmarkContext) -> Iterator[Table | Check]:
    plan = context.plan
    images, originals = context.sample_images(name), context.sample_images(f"{name} fixed")
    if not images and not originals:
        return
    benchmark_model = context.get_model(name)
    has_patches = isinstance(benchmark_model.network, PRM)
    size = {"hanet": plan.slow_fixed, "prm": _PATCH_IMAGE_SIZE}.get(name, plan.fixed)
    calibration = context.get_training_images(
        _CALIBRATION_IMAGE_COUNTS[name] if plan.include_slow_builds else 1, size
    )
    exports = StockExports(benchmark_model, calibration, context.scratch / f"{name}-stock")

    if images:
        cases = _create_headtally_cases(context, name, images)
        cases += _create_stock_cases(context, exports, images, True)
        if has_patches:
            cases += _create_unbatched_cases(context, exports, images)
        if name == "hanet-lite" and plan.include_slow_builds:
            cases.append(context.create_library_case(NANO_MODEL, NANO_CASE, images))
        timings = _time_cases(cases, context.warm_up, plan)
        yield _build_table(
            context, name, f"{name}, {context.describe_images(images)}", timings, images
        )
        yield from _check_targets(context, name, "mixed sizes", timings, include_first_pass=True)

    # A patch network's work does not depend on the image's size, so a crop only saves time.
    if originals and not (has_patches and images):
        images, size_label = context.write_resized_copies(originals, size), "{}x{}".format(*size)
        cases = _create_headtally_cases(context, name, images, include_variants=False)
        cases += _create_stock_cases(context, exports, images, has_patches)
        timings = _time_cases(cases, calibration[:2], plan)
        title = f"{name}, {context.describe_images(originals)}, cropped to {size_label}"
        yield _build_table(context, name, title, timings, images)
        yield from _check_targets(context, name, size_label, timings, include_first_pass=False)


def _create_headtally_cases(
    context: BenchmarkContext, name: str, images: Sequence[Path], include_variants: bool = True
) -> list[BenchmarkCase]:
    benchmark_model, ours = (
        context.get_model(name),
        partial(context.create_library_case, name, images=images),
    )
    cases, default = [ours(HEADTALLY_CASE)], benchmark_model.create_counter().backend
    # The stock cases have no verifier, so these do the same work as they do.
    fastest_precision = import_backend(default.name).list_precisions(benchmark_model.model)[0]
    for precision in dict.fromkeys((fastest_precision, "fp32")):
        is_duplicate = precision == default.precision and not benchmark_model.trained
        if not is_duplicate and _is_backend_usable(benchmark_model, default.name, precision):
            label = f"{HEADTALLY_CASE}, `--precision {precision}{_NO_VERIFY_SUFFIX}"
            cases.append(ours(label, backend=default.name, precision=precision, verify=False))
    if not benchmark_model.trained and default.name == "openvino":  # its FP32 kernels differ
        label = f"{HEADTALLY_CASE}, `--backend onnxruntime --precision fp32{_NO_VERIFY_SUFFIX}"
        cases.append(ours(label, backend="onnxruntime", precision="fp32", verify=False))
    if benchmark_model.trained and include_variants and context.plan.include_slow_builds:
        cases.append(ours(f"{HEADTALLY_CASE}, one `count` at a time", one_by_one=True))
        gpu_backends = filter(is_gpu_backend, BACKENDS)
        for backend in gpu_backends if DEVICE.type == "cuda" else ("onnxruntime",):
            if backend != default.name and _is_backend_usable(benchmark_model, backend, "auto"):
                cases.append(ours(f"{HEADTALLY_CASE}, `--backend {backend}`", backend=backend))
    return cases


def _is_backend_usable(benchmark_model: BenchmarkModel, backend: str, precision: str) -> bool:
    try:
        benchmark_model.create_counter(backend, precision)
    except HeadtallyError as error:
        log.info("  %s in %s is left out: %s", backend, precision, error)
        return False
    return True


def _create_stock_cases(
    context: BenchmarkContext, exports: StockExports, images: Sequence[Path], dynamic: bool
) -> list[BenchmarkCase]:
    """Create the stock cases. `dynamic` ones accept any image size, or a batch of patches."""
    network, plan = exports.benchmark_model.network, context.plan
    pytorch = partial(prepare_pytorch, network, dynamic)
    onnxruntime = partial(exports.prepare_onnxruntime, dynamic)
    openvino = partial(exports.prepare_openvino, dynamic)
    label = "ONNX Runtime"
    cases = [BenchmarkCase(EAGER_CASE, "default", pytorch, images)]
    # PyTorch's export at a dynamic size is slow to build, and its adaptive pools are incorrect.
    if dynamic or not plan.include_slow_builds:
        if plan.include_slow_cases:
            cases.append(BenchmarkCase(label, "default", onnxruntime, images))
        label, onnxruntime = (
            f"{label} on our FP32 graph",
            partial(onnxruntime, use_headtally_graph=True),
        )
    cases += [
        BenchmarkCase(label, "default", onnxruntime, images),
        BenchmarkCase("OpenVINO", "default", openvino, images),
    ]
    if not plan.include_slow_builds:
        return cases
    if plan.include_slow_cases:
        compiled, compile_timeout = (
            partial(pytorch, compiled=True),
            _COMPILE_TIMEOUT if dynamic else math.inf,
        )
        cases.append(BenchmarkCase("`torch.compile`", "default", compiled, images, compile_timeout))
    tuned = {"OpenVINO, throughput mode": partial(openvino, throughput=True)}
    if plan.includes_int8(exports.benchmark_model.model.card.architecture):
        tuned["OpenVINO, NNCF"] = partial(openvino, int8=True)
        tuned["OpenVINO, NNCF, throughput mode"] = partial(openvino, int8=True, throughput=True)
        if DEVICE.type == "cpu":  # the CUDA provider has no INT8 convolution
            tuned[f"{label}, quantised"] = partial(onnxruntime, int8=True)
    # On other CPUs BF16 is emulated, and many times slower.
    if HAS_BF16 or DEVICE.type == "cuda":
        tuned[f"{EAGER_CASE}, autocast"] = partial(pytorch, half=True)
        if not dynamic and plan.include_slow_cases:
            tuned["`torch.compile`, autocast"] = partial(pytorch, half=True, compiled=True)
    return cases + [BenchmarkCase(each, "tuned", tuned[each], images) for each in tuned]


def _create_unbatched_cases(
    context: BenchmarkContext, exports: StockExports, images: Sequence[Path]
) -> list[BenchmarkCase]:
    """Create the patch-by-patch loop, and the compilers at their defaults on a fixed shape."""
    network = move_to_device(exports.benchmark_model.network)
    assert isinstance(network, PRM)
    loop = build_file_counter(partial(count_patch_by_patch, network))
    unbatched = (
        _create_stock_cases(context, exports, images, False)
        if context.plan.include_slow_builds
        else []
    )
    return [BenchmarkCase(PATCH_LOOP_CASE, "default", lambda: (loop, "fp32"), images)] + [
        replace(case, name=f"{case.name}, patch by patch")
        for case in unbatched
        if case.name in ("OpenVINO", "`torch.compile`")
    ]


def _time_cases(
    cases: Sequence[BenchmarkCase], warm_up: Sequence[Path], plan: BenchmarkPlan
) -> list[Timing]:
    # Otherwise the shapes of earlier cases would decide what is compiled.
    torch.compiler.reset()
    return time_interleaved(cases, warm_up, plan.repeats, plan.extra_repeats)


def _build_table(
    context: BenchmarkContext, name: str, title: str, timings: list[Timing], images: Sequence[Path]
) -> Table:
    eager = next(each for each in timings if each.name == EAGER_CASE).counts
    network = context.get_network(name)
    padded = network.tiling.multiple > 1 and get_method(network.method).has_dynamic_size
    padded_counts = (
        list(prepare_counter(context.create_pytorch_counter(name))[0](images)) if padded else eager
    )
    rows = []
    for timing in timings:
        row, reference = build_timing_row(timing), padded_counts if timing.kind == "ours" else eager
        if not timing.error:
            row["Speed-up, first pass"] = compute_speedup(timings[0], timing, first=True)
            row["Speed-up, warm"] = compute_speedup(timings[0], timing)
        if not timing.error and reference and timing.name != NANO_CASE:
            drift = measure_drift(timing.counts, reference, "", "")
            row |= {"Drift, %": 100 * drift.mean, "Worst, %": 100 * drift.worst}
            if drift.mean > MAX_DRIFT:
                row["Note"] = "wrong counts" if timing.precision == "fp32" else "drifts over 1%"
        rows.append(row)
    note = (
        f"On {context.get_model(name).weights}. Times are for one image, from file to count. The "
        "speed-up is a row's time over the first row's. Drift is from eager PyTorch in FP32 on the "
        "same input"
    )
    return Table(title, note + (", which our runtime pads." if padded else "."), rows, timings)


def _check_targets(
    context: BenchmarkContext,
    name: str,
    sizes: str,
    timings: list[Timing],
    include_first_pass: bool,
) -> Iterator[Check]:
    for first in (True, False) if include_first_pass else (False,):
        for ours, baseline_label, baseline, bound in _list_comparisons(
            timings, name, context.is_trained(name), first
        ):
            model_name = NANO_MODEL if ours.name == NANO_CASE else name
            notes = [f"the same {ours.pictures} images"]
            if baseline:
                notes.insert(0, f"{ours.precision} against {baseline.name} in {baseline.precision}")
            if not context.is_trained(model_name):
                notes.append("random weights")
            if not context.is_trained(model_name) or ours.name.endswith(_NO_VERIFY_SUFFIX):
                notes.append("no verifier")
            yield check_target(
                f"{model_name}, {sizes}, {'first pass' if first else 'warm'}: speed-up over "
                f"{baseline_label}",
                compute_speedup(ours, baseline, first),
                "at least",
                bound,
                "; ".join(notes),
            )


def _list_comparisons(
    timings: list[Timing], name: str, is_trained: bool, first: bool
) -> Iterator[tuple[Timing, str, Timing | None, float]]:
    """Yield a case of ours, the label and the case of its baseline, and the target speed-up."""
    ours, timings_by_name = timings[0], {each.name: each for each in timings}
    stock = [each for each in timings if each.kind != "ours"]
    at_defaults = find_fastest((each for each in stock if each.kind == "default"), first)
    yield ours, "the fastest stock case at its defaults", at_defaults, 2
    if name in _MIN_EAGER_SPEEDUPS:
        yield ours, "eager PyTorch", timings_by_name[EAGER_CASE], _MIN_EAGER_SPEEDUPS[name]
    if PATCH_LOOP_CASE in timings_by_name:
        bound = 4 if DEVICE.type == "cpu" else 20
        yield ours, "the plain patch loop", timings_by_name[PATCH_LOOP_CASE], bound
    if NANO_CASE in timings_by_name:
        label = f"the fastest stock case on {name}, tuned or not"
        yield timings_by_name[NANO_CASE], label, find_fastest(stock, first), 2
    for timing in () if first else timings:
        if timing.name.endswith(_NO_VERIFY_SUFFIX) or (timing is ours and not is_trained):
            precision = timing.precision.partition(" ")[0]
            if rivals := [each for each in stock if each.precision.partition(" ")[0] == precision]:
                label = f"the fastest stock case at its precision, {timing.precision}"
                yield timing, label, find_fastest(rivals), 1
