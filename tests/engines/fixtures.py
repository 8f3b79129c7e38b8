"""Fixtures for the GPU code: the fake device, and tiny models that export quickly."""

import dataclasses
import functools
import gc
import shutil
import sys
from pathlib import Path

import pytest

from headtally.backends.cuda import driver
from headtally.modelcard import Training, open_model

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".tools"

requires_no_gpu = pytest.mark.skipif(not driver.get_gpu_error(), reason="this machine has a GPU")


@pytest.fixture
def trt(request, monkeypatch, tmp_path):
    """The fake TensorRT, at the version in `request.param`. Its device is `trt.cuda`."""
    from headtally.backends.cuda import bindings
    from tests.engines.fake_cuda import FakeCuda
    from tests.engines.fake_tensorrt import FakeTensorRt

    module = FakeTensorRt(FakeCuda(), getattr(request, "param", "10.3.0"))
    monkeypatch.setattr(bindings, "cudart", module.cuda)
    monkeypatch.setattr(driver, "get_gpu_error", lambda: None)
    monkeypatch.setitem(sys.modules, "tensorrt", module)
    monkeypatch.setenv("HEADTALLY_CACHE", str(tmp_path / "cache"))
    yield module
    assert module.cuda.faults == []


def is_device_memory_freed(trt):
    gc.collect()
    return trt.cuda.allocation_count == 0


def _copy_model(kind, factory, directory):
    return open_model(shutil.copytree(_export_model(kind, factory.getbasetemp()), directory / kind))


@pytest.fixture
def density_model(tmp_path_factory, tmp_path):
    """A density model that may be padded and tiled, like hanet-lite."""
    return _copy_model("density", tmp_path_factory, tmp_path)


@pytest.fixture
def other_model(tmp_path_factory, tmp_path):
    """Like `density_model`, with other weights."""
    return _copy_model("other", tmp_path_factory, tmp_path)


@pytest.fixture
def unpadded_model(tmp_path_factory, tmp_path):
    """A density model that may not be padded, like hanet."""
    return _copy_model("unpadded", tmp_path_factory, tmp_path)


@pytest.fixture
def patch_model(tmp_path_factory, tmp_path):
    """A PRM that counts every patch in four views."""
    return _copy_model("patches", tmp_path_factory, tmp_path)


@functools.cache
def _export_model(kind, base):
    from headtally.export.model_directory import write_model
    from headtally.models.serialization import build_model_card
    from tests.engines.networks import create_tiny_network

    network = create_tiny_network(kind)
    card = build_model_card("prm-lite" if kind == "patches" else "tiny", network)
    card = dataclasses.replace(card, training=Training("nothing", "none", 0, 0, {}))
    return write_model(network, card, base / f"tiny-{kind}", "fp16").directory
