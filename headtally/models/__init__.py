"""The networks, in PyTorch. Importing a network's module registers it with `create`."""

from headtally.models import baselines, hanet, prm
from headtally.models.network import Graph, Network
from headtally.models.registry import ARCHITECTURES, create, register_network

__all__ = [
    "ARCHITECTURES",
    "Graph",
    "Network",
    "baselines",
    "create",
    "hanet",
    "prm",
    "register_network",
]
