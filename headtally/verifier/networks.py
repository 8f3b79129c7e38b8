"""The verifier's two ONNX graphs, which run as TensorRT engines or else on the CPU.

Each maps a square uint8 tile to a grid of logits that are positive where it shows people.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from headtally.backends.base import Backend
from headtally.media.images import Pixels, resize_image
from headtally.modelcard import SHIPPED_DIRECTORY, read_verified

Logits: TypeAlias = NDArray[np.float32]
GraphRunner: TypeAlias = Callable[[Mapping[str, Any]], Mapping[str, Any]]
"""Maps a graph's inputs to its outputs, by name."""

VERIFIER_DIRECTORY = SHIPPED_DIRECTORY / "verifier"
MANIFEST_FILENAME = "verifier.json"
SCREEN_SIZE, CLASSIFIER_SIZE = 160, 448
INPUT_SIZES = {"screen": SCREEN_SIZE, "classifier": CLASSIFIER_SIZE}

_OVERSAMPLING = 2


class VerifierNetworks:
    """Thread-safe. A graph that is not in `engines` runs on the CPU backend `backend_name`.

    It is loaded there on first use, and most processes need no classifier.
    """

    def __init__(
        self,
        backend_name: str,
        screen_precision: str = "fp32",
        engines: Mapping[str, GraphRunner] | None = None,
    ) -> None:
        self._backend_name, self._engines = backend_name, engines or {}
        self._precisions = {"screen": screen_precision, "classifier": "fp32"}
        self._backends: dict[str, Backend] = {}
        self._lock = threading.Lock()

    def run_screen(self, thumbnail: Pixels) -> Logits:
        """Run MobileNetV4 on the result of `create_thumbnail`. It is too small to share cores."""
        return self._run("screen", thumbnail, single_threaded=True)

    def run_classifier(self, tile: Pixels) -> Logits:
        """Run DINOv2-small, which takes about 300 times the arithmetic of the screen.

        It uses every core: results come in order, so the other workers would soon wait for it.
        """
        pixels = resize_image(tile, CLASSIFIER_SIZE, CLASSIFIER_SIZE)
        return self._run("classifier", pixels, single_threaded=False)

    def _run(self, graph: str, pixels: Pixels, single_threaded: bool) -> Logits:
        inputs = {"image": pixels[None]}
        if graph in self._engines:
            outputs = self._engines[graph](inputs)
        else:
            outputs = self._get_backend(graph).run(graph, inputs, single_threaded=single_threaded)
        return np.asarray(outputs["logits"][0, 0], np.float32)

    def _get_backend(self, graph: str) -> Backend:
        with self._lock:
            if graph not in self._backends:
                precision = self._precisions[graph]
                content = read_graph(graph, precision)
                self._backends[graph] = self._open_backend({graph: content}, precision)
            return self._backends[graph]

    def _open_backend(self, graphs: dict[str, bytes], precision: str) -> Backend:
        if self._backend_name == "openvino":
            from headtally.backends.openvino import OpenVinoBackend

            return OpenVinoBackend(graphs, precision)
        from headtally.backends.onnxruntime import OnnxRuntimeBackend

        return OnnxRuntimeBackend(graphs, precision)


def create_thumbnail(tile: Pixels) -> Pixels:
    """Resize to the screen's input. OpenCV's area filter has SIMD only for a factor of 2."""
    import cv2  # 0.1 s to import, and not needed where little is counted

    oversampled = cv2.resize(tile, (_OVERSAMPLING * SCREEN_SIZE,) * 2)
    return resize_image(np.asarray(oversampled, np.uint8), SCREEN_SIZE, SCREEN_SIZE)


def read_graph(graph: str, precision: str) -> bytes:
    path = VERIFIER_DIRECTORY / f"{graph}.{precision}.onnx"
    return read_verified(path, get_graph_hash(graph, precision))


def get_graph_hash(graph: str, precision: str) -> str:
    manifest = json.loads((VERIFIER_DIRECTORY / MANIFEST_FILENAME).read_bytes())
    return str(manifest["hashes"][f"{graph}.{precision}.onnx"])
