"""Models for test_torchscript.py, written as users write them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm = nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = None if inputs == outputs else nn.Sequential(nn.Conv2d(inputs, outputs, 1, bias=False))

    def forward(self, x):
        identity = x if self.downsample is None else self.downsample(x)
        out = self.norm(self.conv(x))
        out += identity
        return self.relu(out)


class ResNet(nn.Module):
    """Batch norm, in-place operators, a method of its own, and two heads."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(2, 3, 3)
        self.tower = nn.Sequential(Residual(3, 3), Residual(3, 5), Residual(5, 5))
        self.policy = nn.Linear(5, 7)
        self.value = nn.Linear(5, 1)

    def features(self, x):
        return torch.flatten(F.adaptive_avg_pool2d(self.tower(F.relu(self.stem(x))), 1), 1)

    def forward(self, x):
        x = self.features(x)
        return F.log_softmax(self.policy(x), -1), torch.tanh(self.value(x))

    @staticmethod
    def batch(rows):
        return (torch.randn(rows, 2, 6, 6),)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(6)
        self.mlp = nn.Sequential(nn.Linear(6, 9), nn.GELU(), nn.Linear(9, 6))

    def forward(self, x, mask):
        h = self.norm(x)
        return x + self.mlp(F.scaled_dot_product_attention(h, h, h, mask))


class Decoder(nn.Module):
    """Tied weights, sizes and a transposed skip connection that cross every cut, and a dictionary of outputs."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 6)
        self.positions = nn.Parameter(torch.randn(8, 6))
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens, mask):
        rows, length = tokens.shape
        x = self.embed(tokens) + self.positions[:length]
        skip = x.transpose(1, 2)
        for block in self.blocks:
            x = torch.tanh(block(x, mask))
        logits = self.head(x) + F.linear(x, self.embed.weight.flip(0))
        return {"logits": logits.view(rows * length, -1), "skip": skip.transpose(1, 2).view(rows, -1)}

    @staticmethod
    def batch(rows):
        return torch.randint(11, (rows, 5)), (torch.rand(rows, 5, 5) < 0.5) | torch.eye(5, dtype=torch.bool)


class Stock(nn.Module):
    """PyTorch's own LSTM and transformer, whose scripts are full of branches."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(11, 4, sparse=True)
        self.lstm = nn.LSTM(4, 4, batch_first=True)
        layer = nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(4, 3)

    def forward(self, tokens):
        x, state = self.lstm(self.table(tokens))
        return self.head(self.encoder(x)), state[1][0]

    @staticmethod
    def batch(rows):
        return (torch.randint(11, (rows, 3)),)


class Pair(NamedTuple):
    value: Tensor
    label: str


@torch.jit.script
class Scaler:
    def __init__(self, factor: float):
        self.factor = factor


class Dynamic(nn.Module):
    """Control flow that depends on the data, values of every kind across the cuts, and a buffer that is assigned."""

    def __init__(self):
        super().__init__()
        self.teacher = nn.Linear(4, 4)
        self.first = nn.Linear(4, 4)
        self.repeated = nn.Linear(4, 4)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.unused = nn.Linear(4, 4)
        self.rare = nn.Linear(4, 4)
        self.last = nn.Linear(8, 2)
        self.register_buffer("average", torch.ones(4))

    def forward(self, x, bias: Tensor | None = None, turns: int = 2):
        with torch.no_grad():
            target = self.teacher(x)
        scaler = Scaler(0.5 * turns)
        pair = Pair(self.first(x) * self.average, "first")
        self.average = 0.9 * self.average + 0.1 * x.mean(0)
        features = [pair.value]
        by_name = {"target": target}
        x = pair.value
        for _ in range(turns + int(x.sum() > 0)):
            x = torch.tanh(self.repeated(x))
        x = self.frozen(x)
        if bool(target[0, 0] > 0):
            x = self.rare(x)
        features.append(x if bias is None else x + bias)
        out = self.last(torch.cat(features, 1)) * scaler.factor
        if pair.label != "first":
            return [out], bias
        return [out, x - by_name["target"]], bias

    @staticmethod
    def batch(rows):
        return (torch.randn(rows, 4) * 3,)


class Ensemble(nn.Module):
    """Forks, autocast, and a return before the last submodule."""

    def __init__(self):
        super().__init__()
        self.members = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.rounded = nn.Linear(4, 4).float().requires_grad_(False)
        self.last = nn.Linear(4, 2)

    def forward(self, x):
        futures = [torch.jit.fork(member, x) for member in self.members]
        x = torch.stack([torch.jit.wait(future) for future in futures]).sum(0)
        single = x.float()
        with torch.autocast(device_type="cpu", dtype=torch.bfloat16):
            coarse = self.rounded(single)
        if x.size(0) > 1:
            if bool(x.sum() > 0):
                return x + coarse.double()
            y = x * coarse.double()
        else:
            y = x
        return self.last(y)

    @staticmethod
    def batch(rows):
        return (torch.randn(rows, 4),)
