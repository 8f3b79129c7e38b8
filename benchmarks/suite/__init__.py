"""The modules of `speed.py`. Importing this package disables third-party telemetry."""

import os
import sys

# Without this module, OpenVINO's converter and NNCF use stubs that send nothing.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
