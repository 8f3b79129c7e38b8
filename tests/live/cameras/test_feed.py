import threading
import time
from contextlib import suppress

import av
import numpy as np
import pytest
import simplejpeg

from devtools.rig import wait_until
from headtally import InputError
from headtally.live.cameras.feed import Feed, PacketBuffer
from headtally.live.config import Camera
from tests.live.cameras.scenes import encode_h264


def create_buffer():
    decoder = av.CodecContext.create("h264", "r")
    decoder.thread_count = 1
    return PacketBuffer(decoder)


@pytest.mark.parametrize(("b_frames", "lag"), [("0", 0), ("2", 4)])
@pytest.mark.parametrize("poll_interval", [1, 3, 10, 27])
def test_latest_frame_is_returned_at_any_poll_interval(poll_interval, b_frames, lag):
    greys = [np.full((32, 32, 3), 3 * index, np.uint8) for index in range(82)]
    buffer, frame_indices = create_buffer(), []
    for index, packet in enumerate(encode_h264(greys, bf=b_frames, qp="5")):
        buffer.add(packet, packet.pts)
        assert len(buffer) <= 14
        if index % poll_interval == 0 and (frame := buffer.get_latest_frame()):
            frame_indices.append(round(frame.pixels.mean() / 3))
            assert index - lag <= frame_indices[-1] == frame.arrival_time <= index
    assert len(frame_indices) >= 80 // max(poll_interval, int(b_frames) + 1)
    assert frame_indices == sorted(set(frame_indices))


def test_a_stream_joined_midway_waits_for_a_key_frame_and_may_change_size(crowd_image):
    buffer, packets = create_buffer(), encode_h264([crowd_image] * 11)
    for packet in packets[3:10]:
        buffer.add(packet, 0)
    assert buffer.get_latest_frame() is None
    for packet, shape in (
        (packets[10], crowd_image.shape),
        (encode_h264([crowd_image[:64]])[0], (64, 320, 3)),
    ):
        buffer.add(packet, 0)
        assert buffer.get_latest_frame().pixels.shape == shape
        assert buffer.get_latest_frame() is None


def test_frames_that_reference_a_damaged_frame_are_rejected(crowd_image):
    buffer, packets = create_buffer(), encode_h264([np.roll(crowd_image, n, 1) for n in range(11)])
    packets[0] = av.Packet(bytes(packets[0])[: packets[0].size // 2])
    packets[0].is_keyframe = True
    for chunk in (packets[:4], packets[4:8]):
        for packet in chunk:
            buffer.add(packet, 0)
        with pytest.raises(InputError, match="damaged"):
            buffer.get_latest_frame()
    buffer.add(packets[10], 0)
    assert buffer.get_latest_frame().pixels.shape == crowd_image.shape


def test_frames_after_a_dropped_packet_are_rejected(crowd_image):
    buffer, packets = create_buffer(), encode_h264([np.roll(crowd_image, n, 1) for n in range(6)])
    for packet in packets[:2] + packets[3:]:
        buffer.add(packet, 0)
    with pytest.raises(InputError, match="damaged"):
        buffer.get_latest_frame()


@pytest.mark.parametrize("is_snapshot", [False, True])
def test_http_camera_with_cut_jpegs_is_rejected_and_recovers(
    stack, start_http_server, crowd_jpeg, is_snapshot
):
    empty_jpeg = simplejpeg.encode_jpeg(
        np.random.default_rng(0).integers(99, 130, (192, 320, 3), np.uint8)
    )
    bodies, stop = [crowd_jpeg], threading.Event()

    def handle_request(request):
        if is_snapshot:
            body = bodies[-1]
            return request.send_reply(200, body, Content_Length=str(len(body)))
        request.send_reply(200, Content_Type="multipart/x-mixed-replace;boundary=f")
        with suppress(ConnectionError):
            while not stop.is_set():
                body = bodies[-1]
                header = b"--f\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(
                    body
                )
                request.wfile.write(header + body + b"\r\n")
                time.sleep(0.02)
        return None

    def poll_feed():
        """Return the frame's shape, the error message, or None without a new frame."""
        try:
            return (frame := feed.get_latest_frame()) and frame.pixels.shape
        except InputError as error:
            return str(error)

    url = start_http_server(handle_request)
    feed = Feed(Camera("a", url, every=0.05, timeout=30, aspect="10:3"))
    stack.callback(stop.set)
    stack.callback(feed.stop)
    feed.start()
    assert wait_until(poll_feed) == (192, 640, 3)
    bodies.append(empty_jpeg[: len(empty_jpeg) // 3])
    wait_until(lambda: poll_feed() == "the frame is damaged or cut short", 20)
    assert {wait_until(poll_feed) for _ in range(3)} == {"the frame is damaged or cut short"}
    bodies.append(empty_jpeg)
    wait_until(lambda: poll_feed() == (192, 640, 3), 20)
