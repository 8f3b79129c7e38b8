"""Frames as a camera delivers them: noisy, and encoded."""

from fractions import Fraction

import av
import numpy as np


def add_noise(image, deviation, seed):
    noise = np.random.default_rng(seed).standard_normal((*image.shape[:2], 1), np.float32)
    return (image + deviation * noise).round().clip(0, 255).astype(np.uint8)


def encode_h264(images, **options):
    encoder = av.CodecContext.create("libx264", "w")
    encoder.height, encoder.width = images[0].shape[:2]
    encoder.pix_fmt, encoder.time_base = "yuv420p", Fraction(1, 10)
    encoder.options = {"g": "10", "sc_threshold": "0", "bf": "0", **options}
    packets = []
    for index, image in enumerate(images):
        frame = av.VideoFrame.from_ndarray(image, format="rgb24")
        frame.pts = index
        packets += encoder.encode(frame)
    return packets + encoder.encode(None)
