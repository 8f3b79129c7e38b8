"""Graph rewrites that preserve the outputs and run faster in OpenVINO."""

from __future__ import annotations

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from headtally.geometry.patches import FEATURE_NAMES


def use_native_pools(model: ov.Model) -> None:
    """Replace the export's per-axis averaging matrices with OpenVINO's adaptive pool.

    ONNX has no such pool. The matrices take 30 nodes, and 0.8 MB of kernels per input size.
    """
    for column_pool in model.get_ordered_ops():
        if column_pool.get_type_name() != "MatMul":
            continue
        row_pool = _get_producer(column_pool, 0)
        bins = list(column_pool.get_output_partial_shape(0))[2:]
        if (
            row_pool.get_type_name() == "MatMul"
            and _is_averaging_matrix(_get_producer(row_pool, 0))
            and len(bins) == 2
            and all(each.is_static for each in bins)
        ):
            size = np.array([each.get_length() for each in bins])
            pool = ops.adaptive_avg_pool(row_pool.input_value(1), size)
            column_pool.output(0).replace(pool.output(0))


def fix_batch(model: ov.Model, batch_size: int) -> None:
    """The features' batch axis stays dynamic, or each pair of sizes would need compiling."""
    ports = [port for port in model.inputs if port.names.isdisjoint(FEATURE_NAMES)]
    model.reshape({port: [batch_size, *list(port.partial_shape)[1:]] for port in ports})


def transpose_outputs(model: ov.Model) -> None:
    """Convert fixed-size feature maps from the kernels' N x H x W x C with an explicit transpose.

    OpenVINO's implicit one is five times as slow for 16 to 64 channels.
    """
    for result in model.get_results():
        output = result.input_value(0)
        shape, names = output.get_partial_shape(), output.get_names()
        if shape.is_static and len(shape) == 4 and shape[1].get_length() > 1:
            batch_size, channels, height, width = shape.to_shape()
            channels_last = ops.transpose(output, [0, 2, 3, 1])
            # The reshape keeps the two transposes from being cancelled.
            row = ops.reshape(channels_last, [batch_size, 1, height * width, channels], False)
            channels_first = ops.reshape(
                ops.transpose(row, [0, 3, 1, 2]), list(shape.to_shape()), False
            )
            result.input(0).replace_source_output(channels_first.output(0))
            output.set_names(set())
            result.output(0).set_names(names)


def _is_averaging_matrix(node: ov.Node) -> bool:
    """It is a boolean mask over the bins' widths. An imported network has other quotients."""
    if node.get_type_name() != "Divide":
        return False
    mask = _get_producer(node, 0)
    return bool(
        mask.get_type_name() == "Convert" and mask.get_input_element_type(0) == ov.Type.boolean
    )


def _get_producer(node: ov.Node, index: int) -> ov.Node:
    return node.input_value(index).get_node()
