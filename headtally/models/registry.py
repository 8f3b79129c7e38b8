"""The registry of network architectures, and their construction by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from headtally.errors import HeadtallyError
from headtally.models.network import Network
from headtally.settings import build_settings

N = TypeVar("N", bound=Callable[..., Network])


class Architecture(NamedTuple):
    build: Callable[[Any, bool], Network]
    """Takes the settings and `pretrained`."""
    settings_type: type


ARCHITECTURES: dict[str, Architecture] = {}


def register_network(name: str, settings_type: type) -> Callable[[N], N]:
    """Register the decorated `Network` class. `settings_type` is a frozen dataclass."""

    def register(network_type: N) -> N:
        if name in ARCHITECTURES:
            raise ValueError(f"the network {name!r} is already registered")
        ARCHITECTURES[name] = Architecture(network_type, settings_type)
        return network_type

    return register


def create(name: str, pretrained: bool = False, **settings: Any) -> Network:
    """Create an untrained network. `pretrained` downloads ImageNet weights for its backbone."""
    if name not in ARCHITECTURES:
        raise HeadtallyError(f"unknown network {name!r}; choose {', '.join(sorted(ARCHITECTURES))}")
    build, settings_type = ARCHITECTURES[name]
    return build(build_settings(settings_type, settings, f"the settings of {name}"), pretrained)
