"""The configuration of `headtally watch`: its file, and the edits that were made on the page."""

from headtally.live.config.edits import SetupStore, StaleRevisionError, UnknownCameraError
from headtally.live.config.reading import read_config, redact_urls
from headtally.live.config.settings import Camera, Config, WebConfig, find_gstreamer_library
from headtally.live.config.setups import Setup, SetupError

__all__ = [
    "Camera",
    "Config",
    "Setup",
    "SetupError",
    "SetupStore",
    "StaleRevisionError",
    "UnknownCameraError",
    "WebConfig",
    "find_gstreamer_library",
    "read_config",
    "redact_urls",
]
