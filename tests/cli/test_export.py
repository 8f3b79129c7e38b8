import pytest

from headtally.modelcard import open_model


@pytest.mark.slow
def test_a_shipped_model_is_exported_at_a_fixed_size_in_fp16(run_cli, tmp_path):
    options = ("--output", tmp_path, "--size", "160x96", "--precision", "fp16")
    process = run_cli("export", "hanet-lite", *options, in_process=True)
    assert (process.returncode, process.stdout) == (0, "")
    model = open_model(tmp_path)
    assert (model.card.size, list(model.card.variants)) == ((160, 96), ["fp32", "fp16"])
    assert (tmp_path / "density.fp16.160x96.onnx").is_file()
    process = run_cli("compile", tmp_path, "--size", "96x96", "--trtexec", "11", in_process=True)
    assert (process.returncode, "160x96 only" in process.stderr) == (2, True)
    assert "Shapes" not in run_cli("compile", tmp_path, "--trtexec", "11", in_process=True).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hanet-lite", "--size", "8x8"], "32 to 8192"),
        (["hanet-lite", "--images", "nowhere"], "has none"),
        (["nothing"], "neither"),
    ],
)
def test_invalid_option_gives_one_message_and_writes_nothing(run_cli, tmp_path, arguments, message):
    process = run_cli("export", *arguments, "--output", tmp_path / "out", in_process=True)
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (2, "", 1)
    assert message in process.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_process_exits_without_leak_reports(run_cli, tmp_path):
    process = run_cli(
        "export", "hanet-lite", "--output", tmp_path, "--size", "64x64", "--precision", "fp32"
    )
    assert (process.returncode, "leaked" in process.stderr) == (0, False)
