"""End-to-end runs, from labels to a count."""

import json
import os
import re
import shutil
import subprocess
import sys
import time

import pytest

import headtally
from headtally.media.synthetic import draw_crowd
from headtally.modelcard import open_model
from tests.data.files import write_camera_dataset, write_text
from tests.train.small import RECIPES

pytestmark = pytest.mark.slow

RECIPE_TEMPLATE = (
    'start = "trained"\n{}\n[crops]\nsize = 64\nbatch = 4\n[optimiser]\nfreeze_norms = 1\n'
)


@pytest.fixture(scope="module")
def spot_directory(tmp_path_factory):
    return write_camera_dataset(tmp_path_factory.mktemp("data") / "spots")


def train_and_kill_when(predicate, *arguments):
    command = [sys.executable, "-m", "headtally", "train", *map(str, arguments)]
    with subprocess.Popen(command) as process:
        try:
            deadline = time.monotonic() + 900
            while not predicate():
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.005)
        finally:
            process.kill()


def test_killed_run_resumes_and_preserves_previous_model(run_cli, spot_directory, tmp_path):
    output = shutil.copytree(open_model("hanet-lite").directory, tmp_path / "model")
    recipe = write_text(tmp_path / "short.toml", RECIPE_TEMPLATE.format("steps = 60"))

    def count_synthetic_crowd():
        return headtally.load(output, precision="fp32").count(draw_crowd(200, 136)).count

    previous_count, checkpoint = count_synthetic_crowd(), output / "checkpoint.safetensors"
    train_and_kill_when(checkpoint.exists, spot_directory, "--recipe", recipe, "--output", output)
    assert count_synthetic_crowd() == previous_count
    resume_arguments = (spot_directory, "--output", output, "--resume")
    train_and_kill_when(lambda: any(output.glob(".partial-*/model/*.onnx")), *resume_arguments)
    assert count_synthetic_crowd() == previous_count

    process = run_cli("train", *resume_arguments, timeout=900)
    assert process.returncode == 0, process.stderr
    assert "resuming at step 60" in process.stderr
    assert "(not a test score)" in process.stdout
    assert "from step 60 of 60" in process.stdout
    before, after = map(float, re.findall(r"(?:before|after) +([\d.]+)", process.stdout))
    assert after < 0.7 * before
    assert "not clearly better" not in process.stdout
    assert count_synthetic_crowd() != previous_count
    assert not list(output.glob(".*partial*"))
    card = open_model(output).card
    assert set(card.variants) == {"fp32", "fp16", "int8"}
    assert card.drift["fp16"].data == "spots val"
    evaluation = run_cli(
        "evaluate",
        spot_directory,
        "--model",
        output,
        "--split=val",
        "--precision=fp32",
        "--format=json",
    )
    assert json.loads(evaluation.stdout)["mae"] == pytest.approx(after, abs=0.02)


def test_no_improvement_is_reported_and_folds_are_scored_on_held_out_images(
    run_cli, spot_directory, tmp_path
):
    negligible_rate = "rate = 1e-30\n"  # too small to change a weight
    recipe = write_text(
        tmp_path / "still.toml", RECIPE_TEMPLATE.format("steps = 1\nfolds = 2") + negligible_rate
    )
    process = run_cli(
        "train",
        spot_directory,
        "--recipe",
        recipe,
        "--output",
        tmp_path,
        "--precision=fp32",
        timeout=900,
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("not clearly better than hanet-lite") == 2
    assert re.search(r"fold-1 +5 .*\nfold-2 +5 .*\nall +10 .*\nmean of parts", process.stdout)
    for options, message in (([], "add --folds"), (["--folds=3"], "--folds")):
        rejected = run_cli("evaluate", spot_directory, "--model", tmp_path, *options)
        assert (rejected.returncode, message in rejected.stderr) == (2, True)


def test_prm_lite_is_fine_tuned_by_two_processes(spot_directory, tmp_path):
    recipe = write_text(
        tmp_path / "short.toml",
        f"extends = '{headtally.__path__[0]}/train/finetune-prm.toml'\n[crops]\nbatch = 2\n",
    )
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    options = ["--recipe", recipe, "--output", tmp_path, "--minutes=0.02", "--precision=fp32"]
    process = subprocess.run(
        [*launch, "-m", "headtally", "train", spot_directory, *options],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert process.returncode == 0, process.stderr
    assert "2 x cpu" in process.stderr
    assert process.stdout.count("validation MAE") == 1
    assert open_model(tmp_path).card.cc_max == open_model("prm-lite").card.cc_max


def test_paper_recipe_exports_and_needs_flag_for_random_weights(run_cli, tmp_path):
    directory = write_camera_dataset(tmp_path / "data", 3, (64, 48))
    rows = (
        (directory / "labels.csv")
        .read_text()
        .replace("\n", ",part_A\n")
        .replace("part_A", "part", 1)
    )
    write_text(directory / "labels.csv", rows)
    recipe = write_text(
        tmp_path / "short.toml",
        f"extends = '{RECIPES}/hanet/shanghaitech-a.toml'\nsteps = 2\n[crops]\nbatch = 2\n",
    )
    command = (
        "train",
        directory,
        "--recipe",
        recipe,
        "--output",
        tmp_path / "model",
        "--precision=fp32",
    )
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "no-weights")}
    rejected = run_cli(*command, env=os.environ | offline, timeout=900)
    assert rejected.returncode == 2
    assert re.search("vgg16_bn.* could not be downloaded.*--no-pretrained", rejected.stderr)
    assert "Traceback" not in rejected.stderr

    process = run_cli(*command, "--no-pretrained", timeout=900)
    assert process.returncode == 0, process.stderr
    card = open_model(tmp_path / "model").card
    assert (card.architecture, card.training.steps) == ("hanet", 2)
    counted = run_cli("count", directory / "0.png", "--model", tmp_path / "model", "--format=jsonl")
    assert json.loads(counted.stdout)["count"] > 0
