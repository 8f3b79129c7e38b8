"""The producer and consumers of each tensor, which determine where to quantise it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import onnx
from onnx import helper


class GraphIndex:
    """A passthrough node only selects or concatenates values, so it commutes with rounding."""

    def __init__(self, graph: onnx.GraphProto, convolutions: Iterable[onnx.NodeProto]) -> None:
        self._convolutions = {node.output[0] for node in convolutions}
        self._outputs = {each.name for each in graph.output}
        self._producers = {name: node for node in graph.node for name in node.output}
        self._consumers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in graph.node:
            if node.op_type != "Shape":
                for name in node.input:
                    self._consumers[name].append(node)

    def get_passthrough_inputs(self, node: onnx.NodeProto) -> list[str]:
        """Return the data inputs of `node`, if it is a passthrough that only feeds convolutions."""
        selects = node.op_type == "MaxPool" or (
            node.op_type == "Resize" and get_attribute(node, "mode", b"nearest") == b"nearest"
        )
        concatenates = node.op_type == "Concat" and get_attribute(node, "axis") == 1
        if (selects or concatenates) and self._feeds_only_convolutions(node.output[0]):
            return list(node.input[: 1 if selects else None])
        return []

    def find_sources(self, name: str) -> list[str]:
        """Return the tensors whose channels make up `name`, upstream of all passthroughs."""
        inputs = (
            self.get_passthrough_inputs(self._producers[name]) if name in self._producers else []
        )
        return [source for each in inputs for source in self.find_sources(each)] or [name]

    def find_exclusive_output(self, node: onnx.NodeProto) -> str | None:
        """Return the output of `node`, or of its ReLU, if only convolutions consume it."""
        name = node.output[0]
        if name not in self._outputs and [n.op_type for n in self._consumers[name]] == ["Relu"]:
            name = self._consumers[name][0].output[0]
        return name if self._feeds_only_convolutions(name) else None

    def _feeds_only_convolutions(self, name: str) -> bool:
        return name not in self._outputs and all(
            node.output[0] in self._convolutions or name in self.get_passthrough_inputs(node)
            for node in self._consumers[name]
        )


def get_attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)
