import shlex
import subprocess
import sys

import pytest

from headtally.modelcard import open_model
from tests.engines.fixtures import ROOT, requires_no_gpu


def test_output_is_a_complete_model_directory_and_the_hint_uses_it(
    trt, density_model, run_cli, tmp_path
):
    output = tmp_path / "for the gate"
    options = ("--output", output, "--precision", "fp16", "--size", "96x64", "--no-verify")
    process = run_cli("compile", density_model.directory, *options, in_process=True)
    assert (process.returncode, process.stdout) == (0, "")
    added = {each.name for each in output.iterdir()} ^ {
        each.name for each in density_model.directory.iterdir()
    }
    assert added == {"density.fp16.96x64.engine", "density.fp16.96x64.json"}
    assert open_model(output).card == density_model.card
    assert "synthetic scenes" in process.stderr
    assert shlex.split(process.stderr.splitlines()[-1])[-5:-1] == [
        "--model",
        str(output),
        *options[2:4],
    ]


@pytest.mark.parametrize(("version", "flag"), [("8.5", "--buildOnly"), ("11.4", "--skipInference")])
def test_trtexec_commands_need_no_gpu(patch_model, run_cli, version, flag):
    options = ("--precision=fp16", "--no-verify", "--trtexec", version)
    process = run_cli("compile", patch_model.directory, *options, in_process=True)
    first, second = map(shlex.split, process.stdout.splitlines())
    assert process.returncode == 0
    assert f"--onnx={patch_model.graph_path('classify', 'fp16')}" in first
    assert (flag in second, "--fp16" in second) == (True, version == "8.5")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--precision", "int8"], "fp16 or fp32"),
        (["--precision", "bf16"], "fp16 or fp32"),
        (["--size", "big"], "such as 1920x1080"),
        (["--images", "nowhere"], "nowhere has none"),
        (["--trtexec", "8.2"], "from 8.5 on"),
        pytest.param([], "no NVIDIA GPU can be used", marks=requires_no_gpu),
    ],
)
def test_invalid_option_gives_one_message_and_writes_nothing(
    density_model, run_cli, tmp_path, options, message
):
    process = run_cli(
        "compile", density_model.directory, "--output", tmp_path / "o", *options, in_process=True
    )
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (2, "", 1)
    assert message in process.stderr
    assert not (tmp_path / "o").exists()


def test_script_runs_the_command_without_importing_pytorch(density_model):
    script = [
        sys.executable,
        "-X",
        "importtime",
        ROOT / "export/to_engine.py",
        density_model.directory,
    ]
    process = subprocess.run(
        [*script, "--no-verify", "--trtexec", "10.3"], capture_output=True, text=True, cwd=ROOT
    )
    assert process.stdout.startswith("trtexec --onnx=")
    assert " torch\n" not in process.stderr
