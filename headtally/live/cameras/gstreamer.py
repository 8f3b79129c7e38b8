"""A script that runs a GStreamer pipeline, given on standard input as a JSON list of arguments.

`gst-launch-1.0` takes the pipeline on its command line, where other users could read a password.
The only argument is the path of the GStreamer library. It imports only the standard library.
"""

import ctypes
import json
import sys

_STATE_PLAYING = 4
_STATE_CHANGE_FAILURE = 0
_PARSE_FLAG_FATAL_ERRORS = 1
_MESSAGE_EOS_OR_ERROR = 0b11
_CLOCK_TIME_NONE = ctypes.c_uint64(-1)


def run_pipeline(library_path: str, arguments: list[str]) -> None:
    """Return when the pipeline ends or fails."""
    gst = ctypes.CDLL(library_path)
    gst.gst_parse_launchv_full.restype = gst.gst_element_get_bus.restype = ctypes.c_void_p
    gst.gst_init(None, None)
    argv = (ctypes.c_char_p * (len(arguments) + 1))(*(text.encode() for text in arguments))
    pipeline = ctypes.c_void_p(
        gst.gst_parse_launchv_full(argv, None, _PARSE_FLAG_FATAL_ERRORS, None)
    )
    if pipeline and gst.gst_element_set_state(pipeline, _STATE_PLAYING) != _STATE_CHANGE_FAILURE:
        bus = ctypes.c_void_p(gst.gst_element_get_bus(pipeline))
        gst.gst_bus_timed_pop_filtered(bus, _CLOCK_TIME_NONE, _MESSAGE_EOS_OR_ERROR)


if __name__ == "__main__":
    run_pipeline(sys.argv[1], json.load(sys.stdin))
