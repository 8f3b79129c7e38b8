import io
import logging
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
from hypothesis import settings

import headtally
from headtally.cli import main
from tests.engines.fixtures import density_model, other_model, patch_model, trt, unpadded_model

__all__ = ["density_model", "other_model", "patch_model", "trt", "unpadded_model"]

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    os.environ["HEADTALLY_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def data_directory():
    """The directory of real data: ShanghaiTech/, negatives/, exif/, video/ and others."""
    if not os.environ.get("HEADTALLY_DATA"):
        pytest.skip("set HEADTALLY_DATA to run the tests on real data")
    return Path(os.environ["HEADTALLY_DATA"]).resolve()


@pytest.fixture(scope="session")
def counter():
    return headtally.load()


@pytest.fixture(scope="session")
def run_cli():
    """Run the command line in a subprocess, or `in_process` so that it sees the test's fakes."""

    def run_cli(*arguments, in_process=False, timeout=300, **options):
        arguments = list(map(str, arguments))
        if in_process:
            return _run_in_process(arguments, **options)
        command = [sys.executable, "-m", "headtally", *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)

    return run_cli


def _run_in_process(arguments):
    logger, stdout, stderr = logging.getLogger("headtally"), io.StringIO(), io.StringIO()
    handlers, propagate, level = logger.handlers, logger.propagate, logger.level
    try:
        with redirect_stdout(stdout), redirect_stderr(stderr), pytest.raises(SystemExit) as raised:
            main(arguments)
    finally:  # `main` configures the logger
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)
    status = raised.value.code
    return subprocess.CompletedProcess(arguments, status, stdout.getvalue(), stderr.getvalue())
