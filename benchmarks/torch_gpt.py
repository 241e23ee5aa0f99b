"""The PyTorch baseline: the same model and update as a jaxgpt config, with the fast paths that nanoGPT uses.

On GPU: torch.compile, bf16 autocast, fused attention, fused AdamW and a padded vocabulary. On CPU: eager float32.
"""

import time
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from jaxgpt.config import Config, Transformer

ACTIVATIONS = {
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "gelu_sigmoid": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
}


class Block(nn.Module):
    def __init__(self, config: Transformer) -> None:
        super().__init__()
        width, hidden = config.width, config.mlp.width or 4 * config.width
        self.heads, self.activation = config.heads, ACTIVATIONS[config.mlp.activation]
        self.norms = nn.ModuleList(nn.LayerNorm(width, bias=config.bias) for _ in range(2))
        sizes = [(width, 3 * width), (width, width), (width, hidden), (hidden, width)]
        self.qkv, self.out, self.up, self.down = (nn.Linear(*size, bias=config.bias) for size in sizes)

    def forward(self, x_BTD: Tensor) -> Tensor:
        parts = self.qkv(self.norms[0](x_BTD)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        read_BTD = functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x_BTD = x_BTD + self.out(read_BTD)
        return x_BTD + self.down(self.activation(self.up(self.norms[1](x_BTD))))


class Gpt(nn.Module):
    def __init__(self, config: Transformer, vocab: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab, config.width), nn.Embedding(config.context, config.width)
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.layers)))
        self.norm = nn.LayerNorm(config.width, bias=config.bias)
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=config.init_std)

    def forward(self, tokens_BT: Tensor, targets_BT: Tensor) -> Tensor:
        x_BTD = self.blocks(self.tokens(tokens_BT) + self.positions.weight[: tokens_BT.shape[1]])
        logits_BTV = functional.linear(self.norm(x_BTD), self.tokens.weight)
        return functional.cross_entropy(logits_BTV.flatten(0, 1), targets_BT.flatten(), ignore_index=-1)


def time_steps(config: Config, batches: Iterator, timings: int, steps: int) -> dict:
    """Tokens a second in each of `timings` spans of `steps` updates, and the peak memory on a GPU."""
    on_gpu = torch.cuda.is_available()
    device, vocab, options = "cuda" if on_gpu else "cpu", config.model.vocab_size, config.optimizer
    torch.set_float32_matmul_precision("high" if on_gpu else "highest")
    model = Gpt(config.model, vocab + -vocab % 128 if on_gpu else vocab).to(device)
    weights = list(model.parameters())
    groups = [
        {"params": [weight for weight in weights if weight.ndim == 2], "weight_decay": options.weight_decay},
        {"params": [weight for weight in weights if weight.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, options.lr, (options.beta1, options.beta2), fused=True)
    loss_of = torch.compile(model) if on_gpu else model

    def place(ids: object) -> Tensor:
        tensor = torch.from_numpy(ids).long()
        return tensor.pin_memory().to(device, non_blocking=True) if on_gpu else tensor

    speeds = []
    for _ in range(timings):
        began, tokens = time.perf_counter(), 0
        for _ in range(steps):
            tokens_BT, targets_BT = map(place, next(batches)[:2])
            with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
                loss = loss_of(tokens_BT, targets_BT)
            loss.backward()
            nn.utils.clip_grad_norm_(weights, options.clip)
            optimizer.step()
            optimizer.zero_grad()
            tokens += tokens_BT.numel()
        loss.item()  # waits for the device
        speeds.append(tokens / (time.perf_counter() - began))
    peak_memory = torch.cuda.max_memory_allocated() if on_gpu else None
    return {"speeds": speeds, "peak_memory": peak_memory, "version": torch.__version__}
