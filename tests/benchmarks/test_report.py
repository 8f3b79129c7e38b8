import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from PIL import Image

from benchmarks.suite import machine, runner
from benchmarks.suite.results import Spread, Table, check_target, format_cell

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "speed.py"


def run_speed_script(*arguments):
    command = [sys.executable, SCRIPT, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=900)


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        (1234.5678, "1,235"),
        (0.98765, "0.988"),
        (Spread(2.0, 1.0, 30.0), "2.00 (1.00 to 30.0)"),
        ("a|<b>", r"a\|&lt;b>"),
        (None, ""),
    ],
)
def test_format_cell(cell, text):
    assert format_cell(cell) == text


@pytest.mark.parametrize(
    ("cpu_flags", "other_cpu_seconds"),
    [({"avx2"}, 0), ({"avx2", "avx512_vnni", "avx512_bf16"}, 1e6)],
)
def test_failed_section_keeps_partial_results_and_later_sections_run(
    context, tmp_path, monkeypatch, cpu_flags, other_cpu_seconds
):
    def failing_section(context):
        yield check_target("Lead", 1.5, "at least", 2)
        raise RuntimeError("out of memory")

    def passing_section(context):
        yield Table("Three images", "A note.", [{"Case": "ours", "ms": 2.0}])

    monkeypatch.setattr(
        runner, "SECTIONS", {"a": ("A", failing_section), "b": ("B", passing_section)}
    )
    monkeypatch.setattr(machine, "_CPU_FLAGS", cpu_flags)
    monkeypatch.setattr(
        runner, "get_other_cpu_seconds", iter([0, 0, 0, other_cpu_seconds]).__next__
    )
    with mock.patch.dict(os.environ):
        runner.run_sections(context, ["a", "b"], tmp_path)
    text = (tmp_path / "speed.md").read_text()
    assert "| Lead | 1.50 | at least 2 | **no** |" in text
    assert "**This section failed:** RuntimeError: out of memory" in text
    assert "### Three images" in text
    assert "This quick run is a sample" in text
    assert ("The machine was not idle" in text) is bool(other_cpu_seconds)
    assert ("Instruction sets: AVX2\n" in text) is (cpu_flags == {"avx2"})
    assert ("which this one lacks" in text) is (cpu_flags == {"avx2"} and "GPU: none" in text)


@pytest.mark.slow
def test_command_writes_all_report_files(synthetic_data_directory, tmp_path):
    names = ["hanet-lite", "drift", "overhead", "sizes", "processes", "peak"]
    process = run_speed_script(
        "--data",
        synthetic_data_directory,
        "--output",
        tmp_path,
        "--quick",
        "--only",
        ",".join(names),
    )
    assert process.returncode == 0, process.stderr
    report = json.loads((tmp_path / "speed.json").read_text())["sections"]
    assert list(report) == names
    assert all(each["met"] is not None for name in names for each in report[name]["checks"])
    (table,) = report["hanet-lite"]["tables"]
    assert [(each["error"], len(each["passes"])) for each in table["timings"]][:2] == [
        (None, 3)
    ] * 2
    assert all(row["Drift, %"] < 0.1 for row in table["rows"] if row["Precision"] == "fp32")
    assert "| OpenVINO |" in (tmp_path / "speed.md").read_text()
    Image.open(tmp_path / "speed.png").verify()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--quick", "--every-picture"], "not both"),
        pytest.param(["--only", "papr"], "unknown section 'papr'", marks=pytest.mark.slow),
    ],
)
def test_invalid_options_print_one_error_line(tmp_path, options, message):
    process = run_speed_script("--data", tmp_path, "--output", tmp_path / "out", *options)
    assert (process.returncode, len(process.stderr.splitlines())) == (2, 1)
    assert message in process.stderr
    assert not (tmp_path / "out").exists()
