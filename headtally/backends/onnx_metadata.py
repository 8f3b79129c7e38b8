"""Metadata that FP16 export stores in an ONNX graph."""

from __future__ import annotations

from typing import Any

from headtally.backends.base import read_model_graphs
from headtally.backends.onnxruntime import create_session_options, import_onnxruntime
from headtally.modelcard import Model

FP32_LAYERS_KEY = "fp32_layers"
"""The key in an FP16 graph's metadata that lists the layers that must stay in FP32."""
NEAR_FP16_LIMIT_KEY = "near_fp16_limit"
"""The key for the number of those layers whose values would overflow FP16."""


def requires_fp32_layers(model: Model) -> bool:
    """Whether export found layers that overflow unless they stay in FP32."""
    graphs = read_model_graphs(model, "fp16").values() if "fp16" in model.card.variants else ()
    metadata = (
        open_inspection_session(graph).get_modelmeta().custom_metadata_map for graph in graphs
    )
    return any(int(each.get(NEAR_FP16_LIMIT_KEY, 0)) for each in metadata)


def open_inspection_session(graph: bytes) -> Any:
    """For metadata and shapes only. Unlike TensorRT's parser, ONNX Runtime validates the graph."""
    ort, options = import_onnxruntime(), create_session_options(1)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
