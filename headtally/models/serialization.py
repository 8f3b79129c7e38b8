"""Converts a network to and from the files of a model directory."""

from __future__ import annotations

from dataclasses import asdict

import safetensors.torch

from headtally.errors import HeadtallyError
from headtally.modelcard import Model, ModelCard
from headtally.models import Network, create

IMPORTED_PREFIX = "imported:"
"""Starts the `architecture` of a model that has ONNX graphs, but no PyTorch network or weights."""


def is_imported(card: ModelCard) -> bool:
    return card.architecture.startswith(IMPORTED_PREFIX)


def require_network(model: Model) -> None:
    """Raise unless `load_network` can create the model's PyTorch network."""
    if is_imported(model.card):
        raise HeadtallyError(
            f"{model.directory} was imported, and holds ONNX graphs but no PyTorch network. Count "
            "with a backend other than torch, and train it with its own code"
        )


def build_model_card(architecture: str, network: Network) -> ModelCard:
    """Return the card of a network that has not been trained or exported."""
    settings = asdict(network.settings)
    return ModelCard(architecture, settings, network.stride, network.tiling, network.method)


def serialize_weights(network: Network) -> bytes:
    state = {name: value.cpu().contiguous() for name, value in network.state_dict().items()}
    return safetensors.torch.save(state)


def load_network(model: Model) -> Network:
    require_network(model)
    network = create(model.card.architecture, **model.card.settings)
    if network.stride != model.card.stride:
        raise HeadtallyError(
            f"model.json has stride {model.card.stride}, but {model.card.architecture} has stride "
            f"{network.stride}; restore the original model.json"
        )
    try:
        network.load_state_dict(safetensors.torch.load(model.read_weights()))
    except RuntimeError as error:
        raise HeadtallyError(
            f"the weights in {model.directory} do not match the network that its card describes; "
            "copy the whole model directory again"
        ) from error
    return network.eval()
