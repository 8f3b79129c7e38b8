"""`headtally doctor`."""

from __future__ import annotations

import platform
from importlib import metadata

import typer

from headtally import __version__
from headtally.backends.cuda import driver
from headtally.backends.cuda.imports import INSTALL_COMMAND, NO_GPU_MESSAGE
from headtally.backends.registry import BACKENDS, import_backend, is_gpu_backend
from headtally.cli.options import ModelOption
from headtally.concurrency import get_cpu_count
from headtally.errors import HeadtallyError
from headtally.modelcard import DEFAULT_MODEL, Model, open_model
from headtally.output.rows import escape_control_characters
from headtally.runtime.loading import load_backend, load_verifier, select_backend

_PACKAGES = (
    "numpy", "onnxruntime", "onnxruntime-gpu", "openvino", "torch", "tensorrt", "cuda-bindings",
    "polygraphy",
)  # fmt: skip


def doctor(model: ModelOption = DEFAULT_MODEL) -> None:
    """Report what is installed, which backend auto selects and why, and how to fix problems.

    The exit status is 2 if that backend cannot start.
    """
    import cv2

    opened = open_model(model)
    print(f"headtally {__version__}, Python {platform.python_version()}, {platform.platform()}")
    _print_row("cores", str(get_cpu_count()))
    gpu_error = driver.get_gpu_error()
    _print_row("GPU", NO_GPU_MESSAGE.format(gpu_error) if gpu_error else "found")
    print("\nPackages")
    versions = {name: _get_version(name) for name in _PACKAGES}
    _print_row("opencv", cv2.__version__)  # JetPack's is no pip package
    for name, version in versions.items():
        _print_row(name, version or "-")
    if versions["onnxruntime"] and versions["onnxruntime-gpu"]:
        print(
            f"  The two builds of ONNX Runtime overwrite each other's files; run {INSTALL_COMMAND}"
        )
    print(f"\nBackends for {escape_control_characters(model)}")
    for name in BACKENDS:
        _print_row(
            name,
            "no: needs a GPU"
            if gpu_error and is_gpu_backend(name)
            else _describe_precisions(name, opened),
        )
    selection = select_backend(opened)
    print(f"\nauto selects {selection.backend}, because {selection.reason}")
    try:
        backend = load_backend(opened, selection.backend)
        load_verifier(opened, backend)
        print(f"It starts, in {backend.precision}")
    except HeadtallyError as error:
        print(escape_control_characters(f"It cannot start: {error}"))
        raise typer.Exit(2) from error


def _print_row(name: str, value: str) -> None:
    print(f"  {name:24}{escape_control_characters(value)}", flush=True)


def _get_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _describe_precisions(backend: str, model: Model) -> str:
    try:
        return ", ".join(import_backend(backend).list_precisions(model))
    except HeadtallyError as error:
        return f"no: {error}"
