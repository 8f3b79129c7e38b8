"""ONNX Runtime's GPU providers and PyTorch on CUDA, as far as a CPU can run their code."""

import dataclasses

import numpy as np
import pytest
import torch

from headtally import Counter
from headtally.backends import onnxruntime_cuda
from headtally.backends.cuda import driver
from headtally.backends.onnxruntime import create_cpu_session
from headtally.backends.onnxruntime_cuda import ort
from headtally.errors import HeadtallyError
from headtally.media.synthetic import draw_crowd
from headtally.modelcard import Model, open_model
from headtally.models import cuda_backend
from headtally.models.serialization import load_network
from headtally.runtime.loading import load_backend, select_backend, select_cpu_backend
from tests.engines.fixtures import requires_no_gpu

FRAMES = [draw_crowd(250, 200, seed) // (1 + seed) for seed in range(5)]


def compute_density_maps(model, backend):
    return np.array([Counter(model.card, backend).count(frame).density for frame in FRAMES])


@pytest.fixture
def gpu_providers(monkeypatch):
    """ONNX Runtime lists its GPU providers, as onnxruntime-gpu does on any machine."""
    names = ["TensorrtExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(driver, "get_gpu_error", lambda: None)
    monkeypatch.setattr(ort, "get_available_providers", lambda: names)


@pytest.fixture
def requested_providers(gpu_providers, monkeypatch):
    """Run sessions on the CPU, and record the providers that were requested for each."""
    providers = []
    monkeypatch.setattr(onnxruntime_cuda.IoBindingBackend, "device", "cpu")
    monkeypatch.setattr(
        onnxruntime_cuda,
        "create_gpu_session",
        lambda g, p: providers.append(p) or create_cpu_session(g, 1),
    )
    return providers


@pytest.mark.parametrize("fixture_name", ["density_model", "patch_model"])
def test_io_binding_matches_a_plain_session(requested_providers, fixture_name, request):
    model = request.getfixturevalue(fixture_name)
    backend = load_backend(model)
    assert (backend.name, requested_providers[0][0][0]) == (
        "onnxruntime-cuda",
        "CUDAExecutionProvider",
    )
    expected = compute_density_maps(model, load_backend(model, "onnxruntime"))
    np.testing.assert_allclose(compute_density_maps(model, backend), expected, 1e-4, 1e-7)


@pytest.mark.parametrize("name", ["onnxruntime-cuda", "torch-cuda"])
def test_batched_density_maps_match_those_of_single_images(requested_providers, name):
    model = open_model("hanet-lite")
    if name == "torch-cuda":
        backend = cuda_backend.CudaBackend(load_network(model), "fp32")
    else:
        backend = load_backend(model, name, "fp32")
    counter, frames = Counter(model.card, backend), [*FRAMES[:2], FRAMES[2][:99], *FRAMES[3:]]
    reference = Counter(model.card, load_backend(model, "onnxruntime", "fp32"))
    assert counter.estimator.images_per_batch == 8
    for result, frame in zip(counter.count_many(frames), frames, strict=True):
        np.testing.assert_allclose(result.density, reference.count(frame).density, 1e-3, 1e-5)


def test_the_tensorrt_provider_gets_the_profile_and_a_cache_for_each_graph(
    trt, requested_providers, patch_model
):
    load_backend(patch_model, "onnxruntime-tensorrt", "fp16")
    first, second = (providers[0][1] for providers in requested_providers)
    assert (first["trt_fp16_enable"], first["trt_profile_max_shapes"]) == (
        True,
        "image:64x256x256x3",
    )
    assert first["trt_engine_cache_path"] != second["trt_engine_cache_path"]


@pytest.mark.parametrize("trt", ["11.4.0"], indirect=True)
def test_the_tensorrt_provider_refuses_tensorrt_11(trt, requested_providers, density_model):
    with pytest.raises(HeadtallyError, match=r"needs TensorRT 10.*Python 3\.13"):
        load_backend(density_model, "onnxruntime-tensorrt")


@requires_no_gpu
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_falls_back_to_the_cpu_is_an_error(gpu_providers, density_model, capsys):
    with pytest.raises(HeadtallyError, match="could not start its CUDAExecutionProvider"):
        load_backend(density_model, "onnxruntime-cuda")
    assert capsys.readouterr().out == ""


def test_gpu_that_fails_the_self_test_is_rejected(requested_providers, density_model, other_model):
    variant = dataclasses.replace(
        density_model.card.variants["fp32"], answer=other_model.card.variants["fp32"].answer
    )
    card = dataclasses.replace(density_model.card, variants={"fp32": variant})
    with pytest.raises(HeadtallyError, match="off the model's stored self-test result"):
        load_backend(Model(density_model.directory, card), "onnxruntime-cuda")


@requires_no_gpu
def test_engines_without_tensorrt_fall_back_to_the_cpu_with_a_warning(density_model, caplog):
    assert not select_backend(density_model).is_cpu_fallback
    density_model.graph_path("density", "fp32").with_suffix(".engine").touch()
    assert load_backend(density_model).name == select_cpu_backend()
    assert "has engines, but counts on the CPU" in caplog.text


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 0.02)])
def test_pytorch_replays_a_repeated_shape_on_fresh_inputs(
    patch_model, monkeypatch, precision, tolerance
):
    replays = []

    def capture(compute):  # as a CUDA graph does, it fills the same tensors from the same tensors
        outputs = [torch.full_like(each, torch.nan) for each in compute()]
        return lambda: replays.append(torch._foreach_copy_(outputs, compute())), outputs

    monkeypatch.setattr(cuda_backend, "capture_cuda_graph", capture)
    actual = compute_density_maps(
        patch_model, cuda_backend.CudaBackend(load_network(patch_model), precision)
    )
    np.testing.assert_allclose(
        actual, compute_density_maps(patch_model, load_backend(patch_model, "torch")), tolerance
    )
    assert len(replays) == 2 * 3
