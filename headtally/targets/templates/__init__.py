"""The files that `export_target` copies into its output. They run inside Triton or DeepStream."""

from importlib import resources


def read_template(filename: str) -> str:
    return resources.files(__name__).joinpath(filename).read_text(encoding="utf-8")
