"""A model for Triton's Python backend. It needs headtally installed in the server's Python."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

import headtally


class TritonPythonModel:
    def initialize(self, arguments: Mapping[str, str]) -> None:
        parameters = json.loads(arguments["model_config"])["parameters"]
        values = {name: parameter["string_value"] for name, parameter in parameters.items()}
        self._counter = headtally.load(
            Path(__file__).with_name("network"),
            backend=values["backend"],
            precision=values["precision"],
            scale=float(values["scale"]),
            verify={"true": True, "false": False}[values["verify"]],
        )

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        """Return one response per request. An invalid request fails alone."""
        inputs = [triton.get_input_tensor_by_name(each, "image").as_numpy() for each in requests]
        results = self._count_images([bytes(each.item()) for each in inputs if each.size == 1])
        return [
            _build_response(next(results))
            if each.size == 1
            else _build_error_response(f"expected 1 image per request, got {each.size}")
            for each in inputs
        ]

    def _count_images(self, images: Sequence[bytes]) -> Iterator[headtally.Result]:
        if len(images) == 1:  # it can use all cores
            return iter(self._counter.count_batch(images, single_threaded=False))
        return iter(list(self._counter.count_many(images)))


def _build_response(result: headtally.Result) -> Any:
    if result.density is None:
        return _build_error_response(str(result.error))
    outputs = {
        "count": np.array([[result.count]], np.float64),
        "density": np.ascontiguousarray(result.density[None]),
        "warning": np.array([[(result.warning or "").encode()]], object),
    }
    return triton.InferenceResponse([triton.Tensor(*each) for each in outputs.items()])


def _build_error_response(message: str) -> Any:
    error = triton.TritonError(message, triton.TritonError.INVALID_ARG)
    return triton.InferenceResponse([], error)
