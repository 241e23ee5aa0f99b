"""Arrays in, arrays out: each fast path beside its reference, and the choice between them."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from jaxgpt.config import Model
from jaxgpt.hardware import Device

_NVIDIA_OPTIONS = (
    ("xla_gpu_enable_triton_gemm", False),  # cuBLAS needs far less compiling than XLA's own products
    ("xla_gpu_dot_merger_threshold_mb", 0),  # joining the q, k and v products costs copies to part them again
)


@dataclasses.dataclass(frozen=True)
class Kernels:
    """How a model is computed. The default is the reference path; no choice changes what is stored."""

    dtype: Any = jnp.float32  # of products and activations; weights stay float32
    attention: str = "reference"  # a key of attention.CAUSAL
    loss: str = "reference"  # a key of loss.LOSSES
    vocab_multiple: int = 1
    compiler_options: tuple[tuple[str, Any], ...] = ()
    note: str = ""  # why a faster kernel was passed over


def choose_kernels(model: Model, device: Device, dtype: Any = None, *, training: bool = False) -> Kernels:
    """The fastest path for this model on this device."""
    if model.kernels == "reference":
        return Kernels(dtype or jnp.float32)
    if device.platform == "cpu":
        kernels = Kernels(dtype or jnp.float32, "blocked", "one_pass")
    elif device.platform == "tpu":
        kernels = Kernels(dtype or jnp.bfloat16, "reference", "one_pass", vocab_multiple=128)
    else:
        kernels = _gpu_kernels(model, device, dtype)
    if training and getattr(model.attention, "dropout", None):
        return dataclasses.replace(kernels, attention="reference", note="faster attention has no dropout")
    return kernels


def _gpu_kernels(model: Model, device: Device, dtype: Any) -> Kernels:
    major = str(device.compute_capability).partition(".")[0]
    if not major.isdigit():  # AMD's cards have names such as gfx942
        return Kernels(dtype or jnp.bfloat16, "reference", "one_pass", 128, note="cuDNN needs an NVIDIA GPU")
    if int(major) < 8:
        return Kernels(dtype or jnp.float32, "reference", "one_pass", 128, note="bf16 and cuDNN need Ampere or later")
    kernels = Kernels(dtype or jnp.bfloat16, "cudnn", "one_pass", 128, _NVIDIA_OPTIONS)
    if model.head_size % 8 or model.head_size > 128:
        note = f"cuDNN takes head sizes that are multiples of 8 up to 128, not {model.head_size}"
        return dataclasses.replace(kernels, attention="reference", note=note)
    if kernels.dtype != jnp.bfloat16:
        return dataclasses.replace(kernels, attention="reference", note="cuDNN needs bf16")
    return kernels
