"""Selects the backend and the precision for a model on this machine, and loads it."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass
from importlib.util import find_spec

from headtally.backends.base import Backend
from headtally.backends.cuda import driver
from headtally.backends.cuda.imports import INSTALL_COMMAND
from headtally.backends.registry import BACKENDS, import_backend
from headtally.backends.tensorrt.engine_files import list_built_precisions
from headtally.errors import HeadtallyError
from headtally.modelcard import DEFAULT_MODEL, Model, ModelCard, open_model
from headtally.runtime.counter import Counter, CountOptions
from headtally.runtime.self_test import SelfTestError, verify_backend
from headtally.verifier.engine_files import load_verifier_engines
from headtally.verifier.missed_crowds import MissedCrowdDetector
from headtally.verifier.networks import VerifierNetworks
from headtally.verifier.verifier import Verifier

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BackendSelection:
    backend: str
    reason: str
    is_cpu_fallback: bool = False
    """The backend runs on the CPU although the model has TensorRT engines."""


def load(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    backend: str = "auto",
    precision: str = "auto",
    scale: float = 1.0,
    verify: bool = True,
    confidence: bool = False,
    points: bool = False,
) -> Counter:
    """Load a shipped model by name, or a model directory.

    `precision="auto"` selects the fastest precision whose drift on the model card is at most 1%.
    `scale` resizes every image before it is counted. `verify=False` turns the verifier off.
    `confidence` fills each result's `low` and `high`, and `points` fills its `points`.
    """
    opened = open_model(model)
    if opened.card.training is None:
        raise HeadtallyError(
            f"{model} holds an untrained network, whose counts would mean nothing; "
            "train it with `headtally train`"
        )
    loaded = load_backend(opened, backend, precision)
    options = CountOptions(confidence=confidence, points=points)
    if not verify:
        return Counter(opened.card, loaded, scale, options=options)
    networks = load_verifier(opened, loaded)
    return Counter(
        opened.card,
        loaded,
        scale,
        verifier=Verifier(networks, opened.card.stride, opened.card.verifier),
        missed_crowds=MissedCrowdDetector(networks),
        options=options,
    )


def load_verifier(model: Model, backend: Backend) -> VerifierNetworks:
    """Open the verifier's networks for `backend`: on the GPU, if both have TensorRT engines.

    On a CPU, they share the library of `backend`.
    """
    engines = load_verifier_engines(model) if backend.name == "tensorrt" else None
    name = "onnxruntime" if backend.name == "onnxruntime" else select_cpu_backend()
    # The screen is faster in INT8 only on OpenVINO. The model's self-test has checked INT8 there.
    is_int8 = (backend.name, backend.precision) == ("openvino", "int8")
    return VerifierNetworks(name, "int8" if is_int8 else "fp32", engines)


def create_verifier(card: ModelCard) -> Verifier:
    """Create a verifier that runs on the CPU in FP32, for a model that has no backend."""
    return Verifier(VerifierNetworks(select_cpu_backend()), card.stride, card.verifier)


def load_backend(model: Model, backend: str = "auto", precision: str = "auto") -> Backend:
    """Open a backend for any model, trained or not, and run the self-test on it."""
    if backend != "torch":
        model.require_graphs()
    name = backend
    if backend == "auto":
        selection = select_backend(model)
        name = selection.backend
        if selection.is_cpu_fallback:
            log.warning("this model has engines, but counts on the CPU: %s", selection.reason)
    module = import_backend(name)
    available = module.list_precisions(model)
    candidates = [
        each
        for each in available
        if each == precision or (precision == "auto" and model.card.is_drift_acceptable(each))
    ]
    for candidate in candidates:
        opened = module.open_backend(model, candidate)
        try:
            verify_backend(model, opened)
        except SelfTestError:
            # Some CPUs compute INT8 incorrectly. Any other failure is a fault to report.
            if candidate != "int8" or candidate == candidates[-1]:
                raise
        else:
            return opened
    if precision == "auto" and available:
        raise HeadtallyError(
            f"{name} has this model only in {available[0]}, which is not known to drift 1% or "
            f"less; pass --precision {available[0]}, or measure it with `headtally compile "
            "--images`"
        )
    raise HeadtallyError(
        f"{name} cannot run this model in {precision} on this machine; it can run "
        f"{', '.join(available) or 'nothing'}. `headtally {BACKENDS[name].build_command} "
        "--precision` adds a precision"
    )


def select_backend(model: Model) -> BackendSelection:
    """Return the backend that `auto` stands for, and why."""
    has_engines = bool(list_built_precisions(model))
    if has_engines and find_spec("tensorrt"):
        # Even without a GPU: a user who compiled the model expects an error, not a CPU fallback.
        return BackendSelection("tensorrt", "this model has engines")
    if gpu_error := driver.get_gpu_error():
        reason = f"no NVIDIA GPU can be used: {gpu_error}"
        return BackendSelection(select_cpu_backend(), reason, has_engines)
    for name in ("onnxruntime-cuda", "torch-cuda"):
        try:
            import_backend(name).list_precisions(model)
        except HeadtallyError:
            continue
        reason = "TensorRT is not installed" if has_engines else "this model has no engine"
        return BackendSelection(name, f"there is a GPU, and {reason}")
    remedy = "`headtally compile`" if find_spec("tensorrt") else INSTALL_COMMAND
    reason = f"no installed backend can use the GPU yet; run {remedy}"
    return BackendSelection(select_cpu_backend(), reason, has_engines)


def select_cpu_backend() -> str:
    """Return the name of the fastest installed CPU backend."""
    return "openvino" if find_spec("openvino") else "onnxruntime"
