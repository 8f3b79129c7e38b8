"""The differences between TensorRT versions, for both the builder and `trtexec`."""

from __future__ import annotations

import re
from dataclasses import dataclass

from headtally.errors import HeadtallyError


@dataclass(frozen=True, order=True)
class Version:
    major: int
    minor: int = 0

    @classmethod
    def parse(cls, text: str) -> Version:
        match = re.fullmatch(r"v?(\d{1,2})(?:\.(\d{1,2})(?:\.\w+)*)?", text.strip())
        version = match and cls(int(match[1]), int(match[2] or 0))
        if not version or version < cls(8, 5):
            raise HeadtallyError(
                f"{text!r} is not a TensorRT version from 8.5 on, such as 10.3 (in JetPack 6.2)"
            )
        return version

    @property
    def strongly_typed(self) -> bool:
        """The graph alone sets each layer's precision, and an FP16 flag fails the build.

        Before 10.12, the flag lets TensorRT choose for every layer that is not pinned by name.
        """
        return self >= Version(10, 12)

    @property
    def explicit_batch(self) -> bool:
        """The ONNX parser requires the `EXPLICIT_BATCH` flag."""
        return self < Version(10)

    @property
    def reports_progress(self) -> bool:
        return self >= Version(10)
