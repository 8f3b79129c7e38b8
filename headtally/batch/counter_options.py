"""The options that define a counter, shared by the command line, Ray workers and `--resume`."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, replace

from headtally.modelcard import compute_sha256
from headtally.runtime.counter import Counter
from headtally.runtime.loading import load
from headtally.verifier.networks import MANIFEST_FILENAME, VERIFIER_DIRECTORY

VERIFIER_KEY = "verifier version"


@dataclass(frozen=True)
class CounterOptions:
    """The arguments of `headtally.load`."""

    model: str
    backend: str
    precision: str
    scale: float
    verify: bool = True

    def load_counter(self) -> Counter:
        return load(**asdict(self))

    def resolve(self, counter: Counter) -> CounterOptions:
        """Replace `auto` with the choices of `counter`, so that every node counts identically."""
        is_directory = os.path.isfile(os.path.join(self.model, "model.json"))
        return replace(
            self,
            model=os.path.abspath(self.model) if is_directory else self.model,
            backend=counter.backend.name,
            precision=counter.backend.precision,
        )

    def get_settings(self, counter: Counter) -> dict[str, object]:
        """The values that affect counts, by flag. A flag that an older file lacks reads as None."""
        return {
            "--model": [counter.card.architecture, counter.card.weights, counter.card.size],
            "--precision": counter.backend.precision,
            "--scale": self.scale,
            "--no-verify": None if self.verify else True,
            VERIFIER_KEY: compute_verifier_version(counter) if self.verify else None,
        }


def compute_verifier_version(counter: Counter) -> str:
    """Hash the verifier's manifest, which identifies its graphs, and the model's offsets for it."""
    manifest = json.loads((VERIFIER_DIRECTORY / MANIFEST_FILENAME).read_bytes())
    offsets = counter.card.verifier and asdict(counter.card.verifier)
    return compute_sha256(json.dumps([manifest, offsets], sort_keys=True).encode())[:12]
