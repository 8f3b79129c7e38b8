"""The exported repository, in a real Triton server on loopback."""

import json
import os
import socket
import subprocess
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import psutil
import pytest
from PIL import Image

from headtally.errors import HeadtallyError
from headtally.export.model_directory import write_model
from headtally.media.synthetic import draw_crowd
from headtally.modelcard import Training, VerifierOffsets, open_model
from headtally.models.serialization import build_model_card
from headtally.targets import export_target
from headtally.targets.triton import MODEL_NAME
from tests.engines.fixtures import ROOT, TOOLS
from tests.engines.networks import create_tiny_network

PYTHON = TOOLS / "triton/bin/python"
PACKAGES = TOOLS / "triton/lib/python3.10/site-packages"
MODELS = ("hanet-lite", "prm-lite")
ENVIRONMENT = {
    "PATH": f"{PYTHON.parent}:{os.defpath}",
    "PYTHONPATH": f"{ROOT}:{PACKAGES}",
    "LD_LIBRARY_PATH": f"{TOOLS / 'python3.10/lib'}:{PACKAGES / 'nvidia_pytriton.libs'}",
    "CUDA_VISIBLE_DEVICES": "",
}


def find_free_ports():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        return a.getsockname()[1], b.getsockname()[1]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not PYTHON.exists():
        pytest.skip("run .ci/triton to install a Triton server")
    repository = tmp_path_factory.mktemp("repository")
    for name in MODELS:
        export_target(open_model(name), "triton", repository, None)
        (repository / MODEL_NAME).rename(repository / name)
    # A random network counts people everywhere, so the verifier has something to remove.
    network = create_tiny_network("density")
    card = build_model_card("tiny", network)
    card = replace(card, training=Training("none", "none", 0, 0, {}), verifier=VerifierOffsets())
    random_model = write_model(network, card, tmp_path_factory.mktemp("random"))
    export_target(random_model, "triton", repository, None)
    installation, (http_port, grpc_port) = PACKAGES / "pytriton/tritonserver", find_free_ports()
    command = [
        installation / "bin/tritonserver",
        f"--model-repository={repository}",
        f"--backend-directory={installation / 'backends'}",
        *("--http-address=127.0.0.1", f"--http-port={http_port}"),
        *("--grpc-address=127.0.0.1", f"--grpc-port={grpc_port}"),
        "--allow-metrics=false",
    ]
    with (
        subprocess.Popen(command, env=ENVIRONMENT) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{http_port}/v2", trust_env=False) as http,
    ):
        try:
            wait_until_ready(process, http)
            address = f"127.0.0.1:{grpc_port}"
            yield SimpleNamespace(
                pid=process.pid, http=http, address=address, repository=repository
            )
        finally:
            process.terminate()


def wait_until_ready(process, http, timeout=120):
    deadline = time.monotonic() + timeout
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if http.get("/health/ready").is_success:
                return
        time.sleep(0.2)
    pytest.fail("Triton did not become ready")


def run_python(*arguments, **options):
    return subprocess.check_output(
        [PYTHON, *arguments], env=ENVIRONMENT, text=True, timeout=300, **options
    )


def send_requests(server, model, requests):
    script, requests = (
        Path(__file__).with_name("triton_client.py"),
        json.dumps(requests, default=str),
    )
    return json.loads(run_python(script, server.address, model, input=requests))


def count_on_command_line(model, paths):
    output = run_python("-m", "headtally", "count", *paths, "--model", model, "--format", "jsonl")
    return [json.loads(line) for line in output.splitlines()]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Eight images of different sizes and formats. The last gives a decoder warning."""
    directory = tmp_path_factory.mktemp("images")
    paths = [directory / f"{i}.{('jpg', 'png', 'webp')[i % 3]}" for i in range(8)]
    for index, path in enumerate(paths[:-1]):
        Image.fromarray(draw_crowd(241 + 37 * index, 300 - 19 * index, index)).save(path)
    Image.fromarray(draw_crowd(256, 192)[..., 1].astype(np.uint16) * 16).save(paths[-1])
    return paths


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_eight_clients_get_the_count_and_warning_of_the_command_line(server, images, model):
    responses = send_requests(server, model, [[path] for path in images])
    rows = count_on_command_line(model, images)
    assert [r["count"] for r in responses] == pytest.approx([r["count"] for r in rows], abs=0.051)
    assert [r["warning"] for r in responses] == [r.get("warning") or "" for r in rows]
    assert responses[-1]["warning"]
    stride = open_model(model).card.stride
    for response, path in zip(responses, images, strict=True):
        with Image.open(path) as image:
            shape = tuple(-(-side // stride) for side in reversed(image.size))
        assert np.shape(response["density"]) == shape
        assert np.sum(response["density"]) == pytest.approx(response["count"])
    (statistics,) = server.http.get(f"/models/{model}/stats").json()["model_stats"]
    assert max(each["batch_size"] for each in statistics["batch_stats"]) > 1


@pytest.mark.slow
def test_client_gets_the_verified_count_and_warning(server, data_directory, tmp_path):
    with Image.open(min(data_directory.glob("negatives/val/sediment*.jpg"))) as image:
        image.resize((448, 448)).save(path := tmp_path / "gravel.png")
    (response,) = send_requests(server, MODEL_NAME, [[path]])
    (row,) = count_on_command_line(server.repository / MODEL_NAME / "1/network", [path])
    assert response["warning"] == row["warning"]
    assert response["warning"].startswith("the verifier removed")
    assert response["count"] == pytest.approx(row["count"], abs=0.051)


@pytest.mark.slow
def test_invalid_request_fails_alone(server, images, tmp_path):
    truncated, empty, filename = (tmp_path / name for name in ("truncated", "empty", "filename"))
    truncated.write_bytes(images[0].read_bytes()[:2000])
    empty.touch()
    filename.write_text(str(images[0]))  # the server must not open it as a path
    invalid = [[truncated], [empty], [filename], images[:2]]
    requests = [each for pair in zip(invalid, ([p] for p in images), strict=False) for each in pair]
    responses = send_requests(server, MODELS[0], requests)
    assert {each["status"] for each in responses[::2]} == {"StatusCode.INVALID_ARGUMENT"}
    assert "damaged" in responses[0]["error"]
    assert "expected 1 image per request, got 2" in responses[6]["error"]
    expected = [row["count"] for row in count_on_command_line(MODELS[0], images[:4])]
    assert [each["count"] for each in responses[1::2]] == pytest.approx(expected, abs=0.051)


@pytest.mark.slow
def test_server_listens_on_loopback_only(server):
    addresses = {each.laddr.ip for each in psutil.Process(server.pid).net_connections()}
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}


def test_export_keeps_the_other_models_of_a_repository(density_model, tmp_path):
    other = tmp_path / "repository/detector/config.pbtxt"
    other.parent.mkdir(parents=True)
    other.write_text("kept")
    for _ in range(2):
        export_target(density_model, "triton", tmp_path / "repository", None)
    assert other.read_text() == "kept"
    assert open_model(tmp_path / "repository" / MODEL_NAME / "1/network").card == density_model.card


def test_size_is_refused_for_a_dynamic_model(density_model, tmp_path):
    with pytest.raises(HeadtallyError, match="omit --size"):
        export_target(density_model, "triton", tmp_path / "repository", (64, 64))
    assert not (tmp_path / "repository").exists()
