import argparse
import os
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from headtally import HeadtallyError
from headtally.export.importing.checkpoints import load_checkpoint


def create_module(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2))


def add_prefix(state, prefix):
    return {prefix + name: value for name, value in state.items()}


def assert_loads(path, key=None):
    module = create_module(1)
    load_checkpoint(module, path, key)
    torch.testing.assert_close(module.state_dict(), create_module(0).state_dict())


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"model": add_prefix(state, "module.")},
        lambda state: {"state_dict": add_prefix(state, "model._orig_mod.")},
        lambda state: {"net": add_prefix(state, "CCN.module."), "losses": {"a": torch.tensor(1)}},
        lambda state: {"state_dict": state, "best": np.float64(60), "maes": np.ones(2, "f4")},
        lambda state: {"model_state_dict": state, "args": argparse.Namespace(lr=1e-7)},
        lambda state: {"state_dict": state, "optimizer": {"state": {0: {"m": torch.ones(2)}}}},
        lambda state: {name: value for name, value in state.items() if "tracked" not in name},
        lambda state: state | {"0.total_ops": torch.zeros(1)},
    ],
)
def test_common_layouts_load(wrap, zipped, tmp_path):
    checkpoint, path = wrap(create_module(0).state_dict()), tmp_path / "best.pth.tar"
    torch.save(checkpoint, path, _use_new_zipfile_serialization=zipped)
    assert_loads(path)


def test_safetensors_load(tmp_path):
    safetensors.torch.save_file(create_module(0).state_dict(), tmp_path / "w.safetensors")
    assert_loads(tmp_path / "w.safetensors")


def test_gpu_checkpoint_from_python_2_loads(tmp_path):
    """Python 2 pickled bytes as text, and NumPy 1 had other module names."""
    checkpoint = {"state_dict": create_module(0).state_dict(), "best": np.float64(-1)}
    torch.save(checkpoint, path := tmp_path / "w.pth", _use_new_zipfile_serialization=False)
    raw = np.float64(-1).tobytes()
    content = path.read_bytes().replace(b"numpy._core", b"numpy.core")
    content = content.replace(b"X\3\0\0\0cpu", b"U\6cuda:0")
    start = content.index(b"c_codecs\nencode\n")
    end = content.index(b"R", content.index(b"latin1", start) + 9) + 1
    path.write_bytes(content[:start] + b"U\x08" + raw + content[end:])
    assert_loads(path)


def test_one_of_several_state_dicts_must_be_selected(tmp_path):
    states = {"model": create_module(2).state_dict(), "ema": create_module(0).state_dict()}
    torch.save(states, tmp_path / "w.pth")
    with pytest.raises(HeadtallyError, match=r"'model', 'ema'.*--weights-key"):
        assert_loads(tmp_path / "w.pth")
    assert_loads(tmp_path / "w.pth", "ema")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("1.running_var"), "1 missing: 1.running_var"),
        (lambda state: state.update(extra=torch.ones(1)), "1 unexpected: extra"),
        (lambda state: state.update({"0.bias": torch.ones(5)}), r"0.bias \(\[5\], expected \[2\]"),
        (lambda state: state["0.bias"].fill_(np.nan), "with NaN: 0.bias"),
        (lambda state: state.clear(), "no state dict"),
    ],
)
def test_key_that_does_not_fit_is_named(change, message, tmp_path):
    change(state := create_module(0).state_dict())
    torch.save(state, tmp_path / "w.pth")
    with pytest.raises(HeadtallyError, match=message):
        assert_loads(tmp_path / "w.pth")


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_does_not_run(zipped, tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    for checkpoint in ({"state_dict": CreatesDirectory()}, create_module(0)):
        torch.save(checkpoint, tmp_path / "w.pth", _use_new_zipfile_serialization=zipped)
        with pytest.raises(HeadtallyError, match="save the weights alone"):
            assert_loads(tmp_path / "w.pth")
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_truncated_file_is_rejected(zipped, tmp_path):
    path = tmp_path / "w.pth"
    torch.save(create_module(0).state_dict(), path, _use_new_zipfile_serialization=zipped)
    content = path.read_bytes()
    for length in range(len(content) - 1, 0, -37):
        path.write_bytes(content[:length])
        with pytest.raises(HeadtallyError, match="is damaged"):
            assert_loads(path)


@pytest.mark.parametrize("content", [b"", b"<html>", b"PK\3\4", pickle.dumps(3)])
@pytest.mark.parametrize("name", ["w.pth", "w.safetensors"])
def test_damaged_file_gives_a_message(content, name, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(HeadtallyError, match="is damaged"):
        assert_loads(tmp_path / name)
