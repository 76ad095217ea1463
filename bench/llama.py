"""The peer's model: the Llama that braid trains, in plain PyTorch."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.workloads import ROPE_THETA, Workload


# An operator of its own, because the compiler can lower oneDNN's only for inference.
@torch.library.custom_op("peer::onednn_linear", mutates_args=())
def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` on oneDNN, which PyTorch by itself does not use to train in float32."""
    output: Tensor = torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, None, "none", [], "")
    return output


def onednn_gradients(context: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    x, weight = context.saved_tensors
    return onednn_linear(grad, weight.T), onednn_linear(grad.flatten(0, -2).T, x.flatten(0, -2).T)


onednn_linear.register_fake(lambda x, weight: x.new_empty(*x.shape[:-1], len(weight)))
onednn_linear.register_autograd(
    onednn_gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


class OneDnnLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = onednn_linear(x, self.weight)
        return output


class Rope(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        frequencies = ROPE_THETA ** -(torch.arange(0, workload.head_dim, 2) / workload.head_dim)
        angles = torch.outer(torch.arange(workload.seq_len), frequencies).unsqueeze(1)
        self.cos, self.sin = angles.cos(), angles.sin()

    def rotate(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return torch.cat((first * self.cos - second * self.sin, second * self.cos + first * self.sin), dim=-1).to(
            x.dtype
        )

    def forward(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return self.rotate(q), self.rotate(k)


class SwiGlu(nn.Module):
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return functional.silu(gate) * up


class Attention(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.head_dim = workload.head_dim
        self.grouped = workload.kv_heads != workload.heads
        self.q_proj = nn.Linear(workload.dim, workload.dim, bias=False)
        self.k_proj = nn.Linear(workload.dim, workload.kv_heads * self.head_dim, bias=False)
        self.v_proj = nn.Linear(workload.dim, workload.kv_heads * self.head_dim, bias=False)
        self.o_proj = nn.Linear(workload.dim, workload.dim, bias=False)
        self.rope = Rope(workload)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (linear(x).unflatten(-1, (-1, self.head_dim)) for linear in (self.q_proj, self.k_proj, self.v_proj))
        q, k = self.rope(q, k)
        heads = functional.scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True, enable_gqa=self.grouped
        )
        output: Tensor = self.o_proj(heads.transpose(1, 2).flatten(2))
        return output


class Mlp(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(workload.dim, workload.ffn, bias=False)
        self.up_proj = nn.Linear(workload.dim, workload.ffn, bias=False)
        self.down_proj = nn.Linear(workload.ffn, workload.dim, bias=False)
        self.swiglu = SwiGlu()

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down_proj(self.swiglu(self.gate_proj(x), self.up_proj(x)))
        return output


class Block(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(workload.dim, eps=1e-5)
        self.attention = Attention(workload)
        self.mlp_norm = nn.RMSNorm(workload.dim, eps=1e-5)
        self.mlp = Mlp(workload)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        output: Tensor = x + self.mlp(self.mlp_norm(x))
        return output


def llama(workload: Workload, onednn: bool = False) -> nn.Sequential:
    """The embedding, the blocks, and the output head with its norm. Every call gives the same weights."""
    torch.manual_seed(0)
    embedding = nn.Embedding(workload.vocabulary, workload.dim)
    head = nn.Linear(workload.dim, workload.vocabulary, bias=False)
    if workload.tied:
        head.weight = embedding.weight
    model = nn.Sequential(
        embedding,
        *(Block(workload) for _ in range(workload.layers)),
        nn.Sequential(nn.RMSNorm(workload.dim, eps=1e-5), head),
    )
    for module in model.modules():
        if onednn and isinstance(module, nn.Linear):
            module.__class__ = OneDnnLinear
    for parameter in model.parameters():
        if parameter.dim() > 1:
            nn.init.normal_(parameter, std=0.02)
    return model


def load_weights(model: nn.Sequential, file: Path) -> None:
    """Takes every weight from a file that has Hugging Face's names."""
    from safetensors.torch import load_file  # A GPU's machine may have nothing but PyTorch.

    head = len(model) - 1
    renamings = {
        "model.embed_tokens.": "0.",
        "model.norm.": f"{head}.0.",
        "lm_head.": f"{head}.1.",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "mlp_norm",
        "self_attn": "attention",
    }

    def own_name(name: str) -> str:
        for theirs, ours in renamings.items():
            name = name.replace(theirs, ours)
        return re.sub(r"model\.layers\.(\d+)", lambda block: str(int(block[1]) + 1), name)

    weights = {own_name(name): weight for name, weight in load_file(file).items()}
    model.load_state_dict({f"{head}.1.weight": weights["0.weight"]} | weights)  # A tied head is not in the file.
