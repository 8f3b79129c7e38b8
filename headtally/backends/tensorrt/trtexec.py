"""The `trtexec` command that is equivalent to `headtally compile`."""

from __future__ import annotations

import shlex

from headtally.backends.tensorrt.engine_files import EngineFile
from headtally.backends.tensorrt.profiles import BOUNDS, build_profile
from headtally.backends.tensorrt.versions import Version


def build_trtexec_command(file: EngineFile, version: Version) -> str:
    profile = build_profile(file.read_graph(), file.model.card, file.size)
    arguments = [
        "trtexec",
        f"--onnx={file.graph_path}",
        f"--saveEngine={file.path}",
        "--noTF32",
        # It would time the engine on random inputs, and a random index reads out of bounds.
        "--buildOnly" if version < Version(8, 6) else "--skipInference",
    ]
    if profile.shapes:
        arguments += [f"--{bound}Shapes={profile.format_shapes(bound)}" for bound in BOUNDS]
    if version.strongly_typed:
        arguments += ["--stronglyTyped"] * (version.major < 11)  # the default from 11 on
    elif file.precision == "fp16":
        arguments.append("--fp16")
        if fp32_layers := ",".join(f"{name}:fp32" for name in profile.fp32_layers):
            arguments.append("--precisionConstraints=obey")
            arguments += [f"--layerPrecisions={fp32_layers}", f"--layerOutputTypes={fp32_layers}"]
    return shlex.join(arguments)
