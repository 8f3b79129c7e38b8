"""Real processes that are killed: the command itself, and Ray workers."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import numpy as np
import psutil
import pytest
from PIL import Image

from devtools.rig import start_process, wait_until
from headtally import HeadtallyError
from tests.batch.files import SCENES, read_files


@pytest.fixture
def archive(workspace, count):
    """The command for 300 more images, and its output when it is not interrupted."""
    for number in range(300):
        Image.fromarray(np.tile(SCENES[number % 12], (3, 2, 1))).save(f"in/{number + 100}.jpg")
    arguments = ["in", "--zones", "zones.json", "--output"]
    count("in", zones="zones.json", output="expected.csv")
    (workspace / "rows.csv").touch()
    command = [sys.executable, "-m", "headtally", "count", *arguments, "rows.csv"]
    return command, (workspace / "expected.csv").read_bytes()


def has_written_rows(workspace):
    return (workspace / "rows.csv").read_bytes().count(b"\n") > 20


@pytest.mark.slow
def test_killed_run_is_resumed(workspace, archive, count):
    command, expected = archive
    with start_process(command) as process:
        wait_until(lambda: has_written_rows(workspace))
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(HeadtallyError, match="another headtally is writing"):
            count("in", zones="zones.json", output="rows.csv", resume=True)
    assert len((workspace / "rows.csv").read_bytes()) < len(expected)
    count("in", zones="zones.json", output="rows.csv", resume=True)
    assert (workspace / "rows.csv").read_bytes() == expected


@pytest.mark.slow
def test_ray_gives_the_same_rows_when_workers_are_killed(workspace, archive):
    command, expected = archive
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    with start_process([*command, "--ray"], env=environment | {"HOME": str(workspace)}) as process:
        driver, killed = psutil.Process(process.pid), set()

        def list_workers(state=""):
            matches = []
            for child in driver.children(recursive=True):
                with suppress(psutil.Error):
                    title = " ".join(child.cmdline())
                    matches += [child] * (title.startswith("ray::MapWorker") and state in title)
            return matches

        wait_until(lambda: has_written_rows(workspace), 300)
        for member in (driver, *driver.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                assert "dashboard.py" not in " ".join(
                    member.cmdline()
                )  # it would probe for a cloud
                assert all(
                    c.laddr.ip.endswith(("127.0.0.1", "::1")) for c in member.net_connections()
                )
        for worker in wait_until(lambda: list_workers(".submit")):
            worker.kill()
            killed.add(worker.pid)
        wait_until(lambda: {worker.pid for worker in list_workers()} - killed, 300)
        assert process.wait(300) == 1  # the damaged file
    assert (workspace / "rows.csv").read_bytes() == expected


@pytest.mark.slow
def test_ray_gives_the_same_artifacts(workspace, count, run_cli):
    names = ("report", "prelabels", "density_maps", "heatmaps")
    directories = {name: f"local/{name}" for name in names}
    count("in", every=2.0, points=True, blur_heads=True, output="local/rows.csv", **directories)
    flags = [f"--{name.replace('_', '-')}=ray/{name}" for name in names]
    flags += ["--every=2", "--points", "--blur-heads", "--output=ray/rows.csv", "--ray"]
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    completed = run_cli("count", "in", *flags, env=environment | {"HOME": str(workspace)})
    assert completed.returncode == 1, completed.stderr  # the damaged file
    local, remote = read_files("local"), read_files("ray")
    assert remote.pop("report/index.html").count(b"<img") == 8
    assert remote == {name: local[name] for name in local.keys() - {"report/index.html"}}


@pytest.mark.slow
def test_ray_fails_on_a_file_that_crashes_every_worker(tmp_path):
    script = """
import os, sys
import headtally
from headtally.batch.items import Job
from headtally.batch.jobs import JobOptions
from headtally.batch.ray_cluster import count_on_ray

def load_crashing_counter():
    counter = headtally.load()
    counter.backend.run = lambda *args, **options: os._exit(1)
    return counter

list(count_on_ray(load_crashing_counter, [Job(sys.argv[1])], JobOptions()))
"""
    Image.fromarray(SCENES[0]).save(tmp_path / "a.png")
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    command = [sys.executable, "-c", script, tmp_path / "a.png"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert "HeadtallyError: a Ray worker failed: 6 workers died on the 1 file(s)" in process.stderr
    assert "deprecated" not in process.stderr
