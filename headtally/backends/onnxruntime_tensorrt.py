"""ONNX Runtime's TensorRT provider, which builds and caches its own engines on first use."""

from __future__ import annotations

from headtally.backends import onnxruntime_cuda
from headtally.backends.base import AcceptedInput, Backend, read_model_graphs
from headtally.backends.cuda.imports import import_required
from headtally.backends.cuda.limits import MIN_IMAGE_SIDE
from headtally.backends.onnx_metadata import requires_fp32_layers
from headtally.backends.onnxruntime_cuda import CUDA, IoBindingBackend, Provider
from headtally.backends.tensorrt.profiles import BOUNDS, build_profile
from headtally.backends.tensorrt.versions import Version
from headtally.errors import HeadtallyError
from headtally.files import get_cache_directory
from headtally.methods import get_method
from headtally.modelcard import Model, compute_sha256

_PROVIDER = "TensorrtExecutionProvider"


def list_precisions(model: Model) -> list[str]:
    onnxruntime_cuda.require_provider(_PROVIDER)
    if Version.parse(version := import_required("tensorrt").__version__).major >= 11:
        raise HeadtallyError(
            f"ONNX Runtime's provider needs TensorRT 10, and this is {version}; use --backend "
            "tensorrt, or pip install 'tensorrt<11', which needs Python 3.13 or older"
        )
    # The provider chooses each layer's precision itself, whatever the graph says.
    return ["fp32"] if requires_fp32_layers(model) else onnxruntime_cuda.list_precisions(model)


def open_backend(model: Model, precision: str) -> Backend:
    import_required("tensorrt")  # loads the libraries that the provider links to
    sessions = {
        name: onnxruntime_cuda.create_gpu_session(
            graph, [_configure_provider(model, graph, precision), CUDA]
        )
        for name, graph in read_model_graphs(model, precision).items()
    }
    backend = _TensorRtProviderBackend("onnxruntime-tensorrt", precision, sessions)
    if get_method(model.card.method).has_dynamic_size:
        backend.batch_pixels = 0  # the profile of a dynamic size has batch size 1
    return backend


class _TensorRtProviderBackend(IoBindingBackend):
    def find_accepted_input(self, width: int, height: int) -> AcceptedInput:
        size = max(width, MIN_IMAGE_SIDE), max(height, MIN_IMAGE_SIDE)
        return AcceptedInput(size, 1, f"each side must be at least {MIN_IMAGE_SIDE} pixels")


def _configure_provider(model: Model, graph: bytes, precision: str) -> Provider:
    # The provider's own cache key omits the weights and the TensorRT version.
    version = import_required("tensorrt").__version__
    directory = get_cache_directory() / "onnxruntime" / f"{compute_sha256(graph)[:12]}-{version}"
    directory.mkdir(parents=True, exist_ok=True)
    options = {
        "trt_fp16_enable": precision == "fp16",
        "trt_engine_cache_enable": True,
        "trt_engine_cache_path": str(directory),
        "trt_timing_cache_enable": True,
        "trt_timing_cache_path": str(directory),
    }
    profile = build_profile(graph, model.card)
    if profile.shapes:  # without a profile, it rebuilds the engine for each new size
        options |= {f"trt_profile_{bound}_shapes": profile.format_shapes(bound) for bound in BOUNDS}
    return _PROVIDER, options
