"""TLS, snapshot addresses, GStreamer and stalls, against local servers."""

import os
import signal
import ssl
import time

import psutil
import pytest
import trustme

from devtools import rig
from devtools.rig import wait_until
from headtally import InputError
from headtally.live.cameras.feed import Feed
from headtally.live.config import Camera


@pytest.fixture
def start_feed(stack):
    def start(url=None, **settings):
        feed = Feed(Camera("a", url, **{"timeout": 30} | settings))
        stack.callback(feed.stop)
        feed.start()
        return feed

    return start


@pytest.fixture
def clip(tmp_path, crowd_image):
    return rig.encode_clip(tmp_path / "clip.mp4", rig.generate_panning_frames(crowd_image, 5), 10)


def poll_feed(feed):
    """Return the frame's shape, the error message, or None without a new frame."""
    try:
        return (frame := feed.get_latest_frame()) and frame.pixels.shape
    except InputError as error:
        return str(error)


@pytest.mark.parametrize("scheme", ["https", pytest.param("rtsps", marks=pytest.mark.slow)])
def test_tls_is_verified_with_a_private_ca(
    scheme, stack, tmp_path, monkeypatch, start_feed, start_snapshot_camera, crowd_jpeg, clip
):
    authority, ca_file, other_ca_file = trustme.CA(), tmp_path / "ca.pem", tmp_path / "other.pem"
    authority.cert_pem.write_to_path(ca_file)
    trustme.CA().cert_pem.write_to_path(other_ca_file)
    certificate = authority.issue_cert("127.0.0.1")
    if scheme == "https":
        certificate.configure_cert(context := ssl.create_default_context(ssl.Purpose.CLIENT_AUTH))
        url = start_snapshot_camera(lambda _: crowd_jpeg, context) + "/a%20d.jpg"
    else:
        certificate.private_key_and_cert_chain_pem.write_to_path(pem := str(tmp_path / "key.pem"))
        port, tls_port = rig.find_free_port(), rig.find_free_port()
        tls = {"rtspEncryption": "optional", "rtspServerKey": pem, "rtspServerCert": pem}
        tls["rtspsAddress"] = f"127.0.0.1:{tls_port}"
        stack.enter_context(rig.start_rtsp_server(tmp_path, port, **tls))
        stack.enter_context(rig.publish_clip(clip, f"rtsp://127.0.0.1:{port}/a"))
        url = f"rtsps://127.0.0.1:{tls_port}/a"

    def assert_counted(feed):
        wait_until(lambda: poll_feed(feed) == (192, 320, 3), 30)

    def assert_refused(feed, reason):
        message = wait_until(lambda: poll_feed(feed))
        assert message.startswith(f"dead: the TLS certificate is not trusted ({reason}")
        assert "ca_file" in message
        assert feed.connection_count == 0

    assert_counted(start_feed(url, ca_file=str(ca_file)))
    assert_counted(start_feed(url, tls_verify=False))
    assert_counted(start_feed(url, options={"tls_verify": "0"}))
    assert_refused(start_feed(url), "unable to get local issuer")
    assert_refused(start_feed(url, ca_file=str(other_ca_file)), "unable to get local issuer")
    other_name = url.replace("127.0.0.1", "localhost")
    assert_refused(start_feed(other_name, ca_file=str(ca_file)), "Hostname mismatch")
    monkeypatch.setenv("SSL_CERT_FILE", str(ca_file))  # the system's root certificates
    assert_counted(start_feed(url))


def test_https_on_a_plain_port_is_explained(start_feed, start_snapshot_camera, crowd_jpeg):
    feed = start_feed(start_snapshot_camera(lambda _: crowd_jpeg).replace("http", "https"))
    assert wait_until(lambda: poll_feed(feed)).startswith("dead: the TLS handshake failed")


@pytest.mark.parametrize(
    ("path", "password"),
    [
        ("/gate%20door.jpg", ""),
        ("/%2d.JPEG", ""),
        ("/get?name=%3d.png", ""),
        ("/a*.jpg", ""),
        ("/a.jpg", "pass@dog"),
    ],
)
def test_snapshot_address_is_not_a_pattern(
    start_feed, start_snapshot_camera, crowd_jpeg, path, password
):
    url = start_snapshot_camera(lambda requested: crowd_jpeg if requested == path else None)
    feed = start_feed(url + path, username="viewer" if password else None, password=password)
    assert wait_until(lambda: poll_feed(feed)) == (192, 320, 3)


def test_pipeline_is_on_no_command_line(start_feed):
    feed = start_feed(gstreamer="videotestsrc is-live=true name=s3cret")
    assert wait_until(lambda: poll_feed(feed)) == (240, 320, 3)
    commands = [" ".join(child.cmdline()) for child in psutil.Process(os.getpid()).children()]
    assert any("gstreamer" in command for command in commands)
    assert not any("s3cret" in command for command in commands)


@pytest.mark.slow
def test_stalled_stream_gives_no_frame_as_fresh(stack, tmp_path, start_feed, clip):
    url = f"rtsp://127.0.0.1:{(port := rig.find_free_port())}/a"
    server = stack.enter_context(rig.start_rtsp_server(tmp_path, port))
    stack.enter_context(rig.publish_clip(clip, url))
    feed = start_feed(url, timeout=2)
    wait_until(lambda: poll_feed(feed) == (192, 320, 3))
    server.send_signal(signal.SIGSTOP)  # the connection stays open, without data
    stall_time = time.monotonic()
    wait_until(lambda: feed._connection_error)  # FFmpeg has flushed its parser by then
    assert poll_feed(feed) == "dead: no frame for 2 s"
    assert feed.deadline < stall_time + 3.5  # the flushed frame would extend it to 4 s
