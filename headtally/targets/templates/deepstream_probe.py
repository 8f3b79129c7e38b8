"""Reads the counts that nvinfer attached to a buffer. It needs pyds and NumPy, not headtally.

def print_counts(pad, info):
    for frame, count in read_counts(info.get_buffer()):
        print(frame.source_id, frame.frame_num, count)
    return Gst.PadProbeReturn.OK

nvinfer.get_static_pad("src").add_probe(Gst.PadProbeType.BUFFER, print_counts)
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyds


def read_counts(buffer: Any) -> Iterator[tuple[Any, float]]:
    """Yield the `NvDsFrameMeta` and the count of each frame in `buffer` that nvinfer processed."""
    batch = pyds.gst_buffer_get_nvds_batch_meta(hash(buffer))
    for frame in _iterate_list(batch.frame_meta_list, pyds.NvDsFrameMeta):
        for meta in _iterate_list(frame.frame_user_meta_list, pyds.NvDsUserMeta):
            if meta.base_meta.meta_type != pyds.NvDsMetaType.NVDSINFER_TENSOR_OUTPUT_META:
                continue
            layer = pyds.get_nvds_LayerInfo(pyds.NvDsInferTensorMeta.cast(meta.user_meta_data), 0)
            if layer.layerName == "density":  # other networks may attach tensors too
                pointer = ctypes.cast(pyds.get_ptr(layer.buffer), ctypes.POINTER(ctypes.c_float))
                density = np.ctypeslib.as_array(pointer, (layer.dims.numElements,))
                yield frame, float(density.sum(dtype=np.float64))


def _iterate_list(node: Any, item_type: Any) -> Iterator[Any]:
    while node is not None:
        yield item_type.cast(node.data)
        node = node.next
