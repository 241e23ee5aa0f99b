"""The transformer. Importing its parts registers each one for its config variant."""

from jaxgpt.model import attention, mlp, norms, positions  # noqa: F401
from jaxgpt.model.base import Context, Layer, layer
from jaxgpt.model.transformer import Transformer
from jaxgpt.model.weights import count_parameters, create_weights, declared_weights

__all__ = ["Context", "Layer", "Transformer", "count_parameters", "create_weights", "declared_weights", "layer"]
