"""The networks' multiply-adds, and their rate as a fraction of the hardware's peak."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from headtally.concurrency import get_cpu_count
from headtally.media.images import read_image_size
from headtally.methods import get_method

from ..context import BenchmarkContext
from ..machine import DEVICE, HAS_BF16
from ..results import Check, Row, Table
from ..timing import build_timing_row, time_call, time_interleaved

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.int8}
_RUN_COUNT = 8
_CHANNEL_COUNT = 256


def measure_peak_utilization(context: BenchmarkContext) -> Iterator[Table | Check]:
    if DEVICE.type == "cpu" and not find_spec("openvino"):
        yield Table("The hardware's peak", "", [{"Note": "not installed: openvino"}])
        return
    plan, side = context.plan, context.plan.matrix
    precisions = _DTYPES if DEVICE.type == "cuda" else ["fp32", *["bf16"] * HAS_BF16, "int8"]
    peaks = {precision: measure_peak_gmacs(precision, side) for precision in precisions}
    note = f"The best of {_RUN_COUNT} OpenVINO runs of a 3x3, {_CHANNEL_COUNT}-channel convolution."
    if DEVICE.type == "cuda":
        note = f"The best of {_RUN_COUNT} products of two {side}x{side} matrices, in PyTorch."
    yield Table("The hardware's peak", note, [{"Precision": p, "GMAC/s": peaks[p]} for p in peaks])

    sizes = dict.fromkeys(context.list_small_models(), (1024, 768)) | (
        {"hanet": plan.slow_fixed} if plan.include_slow_cases else {}
    )
    images = {name: context.write_mosaic(size) for name, size in sizes.items()}
    cases = [
        context.create_library_case(
            name, name, [image] * get_cpu_count() * (1 if name == "hanet" else 4)
        )
        for name, image in images.items()
    ]
    rows: list[Row] = []
    for timing in time_interleaved(cases, context.warm_up, plan.repeats):
        if timing.error:
            rows.append(build_timing_row(timing))
            continue
        gmacs, milliseconds = (
            count_gmacs(context, timing.name, images[timing.name]),
            timing.get_warm_ms_per_image(),
        )
        achieved = 1000 * gmacs / milliseconds.median
        rows.append(
            {
                "Case": timing.name,
                "Precision": timing.precision,
                "Size": "{}x{}".format(*sizes[timing.name]),
                "GMAC": gmacs,
                "Warm, ms": milliseconds,
                "GMAC/s": achieved,
                "Of that precision's peak, %": 100 * achieved / peaks[timing.precision.split()[0]],
            }
        )
    note = (
        "Multiply-adds of convolutions and linear layers; a patch network's depend on the image. "
        "Times are from file to count, so decoding and padding count against the rate."
    )
    yield Table("Utilisation of the peak", note, rows)


def count_gmacs(context: BenchmarkContext, name: str, image: Path) -> float:
    network, (width, height) = context.get_network(name), read_image_size(image)
    # A density network's work depends only on the input shape.
    if get_method(network.method).has_dynamic_size:
        batch = torch.empty(1, height, width, 3, dtype=torch.uint8, device="meta")
        work: Callable[[], object] = partial(copy.deepcopy(network).to("meta"), batch)
    else:
        work = partial(context.create_pytorch_counter(name).count, image)
    with torch.no_grad(), FlopCounterMode(display=False) as flop_counter:
        work()
    return float(flop_counter.get_total_flops()) / 2e9


def measure_peak_gmacs(precision: str, side: int) -> float:
    run, work = (_prepare_gpu_kernel if DEVICE.type == "cuda" else _prepare_cpu_kernel)(
        precision, side
    )
    return work / min(time_call(run) for _ in range(_RUN_COUNT)) / 1e9


def _prepare_gpu_kernel(precision: str, side: int) -> tuple[Callable[[], object], int]:
    matrix = torch.randint(-9, 9, (side, side), device=DEVICE).to(_DTYPES[precision])
    multiply: Any = torch._int_mm if precision == "int8" else torch.mm
    return lambda: multiply(matrix, matrix.T)[0, 0].item(), side**3


def _prepare_cpu_kernel(precision: str, side: int) -> tuple[Callable[[], object], int]:
    """Use OpenVINO's convolution: its matrix product is no faster in INT8 on some CPUs."""
    import openvino as ov

    ops, rng, cells = ov.opset13, np.random.default_rng(0), side // 16
    image = rng.random((1, _CHANNEL_COUNT, cells + 2, cells + 2), np.float32)
    weights = rng.random((_CHANNEL_COUNT, _CHANNEL_COUNT, 3, 3), np.float32)
    parameter = ops.parameter(image.shape, np.float32)
    features, kernel = parameter, ops.constant(weights)
    # OpenVINO recognises an INT8 layer by its FakeQuantize inputs.
    if precision == "int8":
        features = ops.fake_quantize(features, *map(np.float32, (0, 1, 0, 1)), 256)
        kernel = ops.fake_quantize(kernel, *map(np.float32, (-2, 2, -2, 2)), 255)
    model = ov.Model(
        [ops.convolution(features, kernel, [1, 1], [0, 0], [0, 0], [1, 1])], [parameter]
    )
    settings = {"INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32"}
    request = ov.Core().compile_model(model, "CPU", settings).create_infer_request()
    run = partial(request.infer, [image], share_inputs=True, share_outputs=True)
    return run, weights.size * cells**2
