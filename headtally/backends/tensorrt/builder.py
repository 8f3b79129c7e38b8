"""Builds an engine from an ONNX graph, on TensorRT 8.6 to 11."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from headtally.backends.cuda.imports import import_required
from headtally.backends.tensorrt.logger import capture_log_messages, get_logger
from headtally.backends.tensorrt.profiles import Profile
from headtally.backends.tensorrt.versions import Version
from headtally.errors import HeadtallyError
from headtally.files import write_file

ProgressCallback: TypeAlias = Callable[[float], None]
"""Receives the completed fraction of a build, from 0 to 1."""

_FIXED_SHAPE_WARNING = "not self-consistent"  # a warning, but the engine fails at most sizes


def build_engine(
    graph: bytes, profile: Profile, precision: str, cache_path: Path, report: ProgressCallback
) -> bytes:
    """`cache_path` is TensorRT's timing cache, which speeds up later builds."""
    trt = import_required("tensorrt")
    version = Version.parse(trt.__version__)
    with capture_log_messages() as messages:
        builder = trt.Builder(get_logger(trt))
        network = builder.create_network(_get_network_flags(trt, version))
        parser = trt.OnnxParser(network, get_logger(trt))  # owns the weights until the build ends
        if not parser.parse(graph):
            reasons = "; ".join(parser.get_error(i).desc() for i in range(parser.num_errors))
            raise HeadtallyError(f"TensorRT {trt.__version__} cannot read the graph: {reasons}")
        config = builder.create_builder_config()
        config.clear_flag(trt.BuilderFlag.TF32)  # it rounds FP32 as FP16 does
        if precision == "fp16" and not version.strongly_typed:
            _allow_fp16(trt, network, config, profile)
        if profile.shapes:
            config.add_optimization_profile(_create_optimization_profile(trt, builder, profile))
        cache = _load_timing_cache(config, cache_path)
        if version.reports_progress:
            config.progress_monitor = _create_progress_monitor(trt, report)
        engine = builder.build_serialized_network(network, config)
    if shape_warnings := [message for message in messages if _FIXED_SHAPE_WARNING in message]:
        raise HeadtallyError(
            f"the graph has a hard-coded size; export it with a --size ({shape_warnings[0]})"
        )
    if engine is None:
        raise HeadtallyError(
            f"TensorRT {trt.__version__} could not build the engine ({'; '.join(messages[-3:])}). "
            "Free some of the GPU's memory, or try a --size"
        )
    write_file(cache_path, bytes(cache.serialize()))
    return bytes(engine)


def _get_network_flags(trt: Any, version: Version) -> int:
    if version.explicit_batch:
        return 1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)
    if version.strongly_typed:
        return 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    return 0


def _allow_fp16(trt: Any, network: Any, config: Any, profile: Profile) -> None:
    config.set_flag(trt.BuilderFlag.FP16)
    config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.name in profile.fp32_layers:
            layer.precision = trt.DataType.FLOAT
            for index in range(layer.num_outputs):
                layer.set_output_type(index, trt.DataType.FLOAT)


def _create_optimization_profile(trt: Any, builder: Any, profile: Profile) -> Any:
    shapes = builder.create_optimization_profile()
    for name, each in profile.shapes.items():
        shapes.set_shape(name, trt.Dims(each.min), trt.Dims(each.opt), trt.Dims(each.max))
    return shapes


def _load_timing_cache(config: Any, path: Path) -> Any:
    cache = config.create_timing_cache(path.read_bytes() if path.is_file() else b"")
    if cache is None or not config.set_timing_cache(cache, False):  # damaged, or another GPU's
        cache = config.create_timing_cache(b"")
        config.set_timing_cache(cache, False)
    return cache


def _create_progress_monitor(trt: Any, report: ProgressCallback) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        """Phases nest: each is a fraction of one step of its parent."""

        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.steps: dict[str, int] = {}
            self.completed_steps: dict[str, int] = {}

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            self.steps[phase_name], self.completed_steps[phase_name] = max(num_steps, 1), 0

        def step_complete(self, phase_name: str, step: int) -> bool:
            self.completed_steps[phase_name], fraction = step + 1, 0.0
            for name, steps in reversed(self.steps.items()):
                fraction = min((self.completed_steps[name] + fraction) / steps, 1)
            report(fraction)
            return True

        def phase_finish(self, phase_name: str) -> None:
            self.steps.pop(phase_name, None)

    return Monitor()
