import copy
import json
import os
import subprocess
import sys
import threading
from contextlib import ExitStack
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
import simplejpeg
from prometheus_client.parser import text_string_to_metric_families

from devtools.rig import start_process, wait_until
from headtally.live.batching import Batcher
from headtally.media.synthetic import draw_crowd


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="session")
def crowd_image():
    return draw_crowd(320, 192)


@pytest.fixture(scope="session")
def crowd_jpeg(crowd_image):
    return simplejpeg.encode_jpeg(crowd_image)


@pytest.fixture
def warning_batcher(counter):
    """The real model, with a warning on every count."""
    wrapper = copy.copy(counter)
    wrapper.count_batch = lambda *arguments, **options: [
        replace(result, warning="<b>verify</b>")
        for result in counter.count_batch(*arguments, **options)
    ]
    return Batcher(wrapper)


@pytest.fixture
def start_http_server(stack):
    """Serve `handle_request(request)` on loopback for GET and POST, and return the base URL."""

    def start(handle_request, tls_context=None):
        class Handler(BaseHTTPRequestHandler):
            do_GET = do_POST = handle_request

            def send_reply(self, status, body=b"", **headers):
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name.replace("_", "-"), value)
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        stack.callback(server.shutdown)
        return f"{'https' if tls_context else 'http'}://127.0.0.1:{server.server_port}"

    return start


@pytest.fixture
def start_snapshot_camera(start_http_server):
    """Serve `get_jpeg(path)` as a snapshot, or status 503 for None, and return the base URL."""

    def start(get_jpeg, tls_context=None):
        def handle_request(request):
            body = get_jpeg(request.path) or b""
            request.send_reply(200 if body else 503, body, Content_Length=str(len(body)))

        return start_http_server(handle_request, tls_context)

    return start


class CommandProcess:
    """`headtally watch` or `serve`, in a process of its own."""

    def __init__(self, stack, directory, arguments, environment):
        self.stdout_path, self.stderr_path = directory / "stdout", directory / "stderr"
        streams = {"stdout": self.stdout_path.open("wb"), "stderr": self.stderr_path.open("wb")}
        command = [sys.executable, "-m", "headtally", *arguments]
        self.process = stack.enter_context(
            start_process(command, env=os.environ | environment, **streams)
        )
        for stream in streams.values():
            stream.close()

    @property
    def address(self):
        def read_address():
            assert self.process.poll() is None, self.stderr_path.read_text()
            return self.stderr_path.read_text().partition("listening on ")[2].partition("\n")[0]

        return wait_until(read_address)

    def read_messages(self, message_type, source):
        messages = map(json.loads, self.stdout_path.read_text().split("\n")[:-1])
        return [
            message
            for message in messages
            if (message["type"], message["source"]) == (message_type, source)
        ]

    def get_last_row(self, source):
        return [{"count": None, "error": ""}, *self.read_messages("count", source)][-1]

    def read_metric(self, name, **labels):
        families = text_string_to_metric_families(httpx.get(f"{self.address}/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        (value,) = (s.value for s in samples if (s.name, s.labels) == (f"headtally_{name}", labels))
        return value

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(60)
        except subprocess.TimeoutExpired:
            pytest.fail(f"the process did not exit: {self.stderr_path.read_text()}")


@pytest.fixture
def start_command(stack, tmp_path):
    return lambda *arguments, **environment: CommandProcess(stack, tmp_path, arguments, environment)


@pytest.fixture
def start_watch(start_command, tmp_path):
    def start_watch(text, **environment):
        (tmp_path / "cameras.toml").write_text(text)
        return start_command("watch", tmp_path / "cameras.toml", **environment)

    return start_watch
