"""The models. Importing their parts registers each one for its config variant."""

from jaxgpt.model import attention, early, experts, latent, mlp, ngram, norms, positions  # noqa: F401
from jaxgpt.model.attention import Attention
from jaxgpt.model.base import Context, Layer, layer
from jaxgpt.model.network import Network, network
from jaxgpt.model.transformer import Transformer
from jaxgpt.model.weights import count_parameters, create_weights, declared_weights

__all__ = [
    "Attention", "Context", "Layer", "Network", "Transformer",
    "count_parameters", "create_weights", "declared_weights", "layer", "network",
]  # fmt: skip
