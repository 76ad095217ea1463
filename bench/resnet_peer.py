"""One rank of the peer of bench/resnet.py: the ResNet and loss of examples/self_play, under PyTorch's DDP over Gloo.

`python -m bench.resnet_peer FOLDER STEPS RANK [compiled] [channels-last]` starts from the weights and the batch that
braid's side left in FOLDER. Rank 0 prints each step's seconds and its own loss.
"""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import silu

from bench.workloads import CORES

ROWS, COLUMNS = 6, 7
BLOCKS, CHANNELS, HEAD_CHANNELS = 5, 64, 8


class ConvNorm(nn.Module):
    def __init__(self, inputs: int, outputs: int, side: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, side, padding=side // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        normalised: Tensor = self.norm(self.conv(x))
        return normalised


class Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = ConvNorm(CHANNELS, CHANNELS, 3), ConvNorm(CHANNELS, CHANNELS, 3)

    def forward(self, x: Tensor) -> Tensor:
        return silu(x + self.second(silu(self.first(x))))


class ResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = ConvNorm(2, CHANNELS, 3)
        self.tower = nn.Sequential(*(Residual() for _ in range(BLOCKS)))
        self.head = ConvNorm(CHANNELS, HEAD_CHANNELS, 1)
        self.policy = nn.Linear(HEAD_CHANNELS * ROWS * COLUMNS, COLUMNS)
        self.value = nn.Linear(HEAD_CHANNELS * ROWS * COLUMNS, 1)

    def forward(self, planes: Tensor) -> tuple[Tensor, Tensor]:
        features = silu(self.head(self.tower(silu(self.stem(planes))))).flatten(1)
        is_full = planes[:, :, -1].sum(1) > 0
        return self.policy(features).masked_fill(is_full, -1e9).log_softmax(1), self.value(features).tanh().squeeze(1)


def ppo_loss(net: nn.Module, positions: Tensor, memory_format: torch.memory_format) -> Tensor:
    move, log_probability, outcome = positions[:, -3:].unbind(1)
    policy, value = net(positions[:, :-3].reshape(-1, 2, ROWS, COLUMNS).contiguous(memory_format=memory_format))
    ratio = (policy.gather(1, move.long()[:, None]).squeeze(1) - log_probability).exp()
    advantage: Tensor = outcome - value
    gain = torch.min(ratio * advantage.detach(), ratio.clamp(0.7, 1.3) * advantage.detach())
    entropy: Tensor = -(policy.exp() * policy).sum(1)
    return torch.mean(advantage.square() - gain - 0.02 * entropy)


def train(folder: Path, steps: int, flags: list[str]) -> None:
    memory_format = torch.channels_last if "channels-last" in flags else torch.contiguous_format
    net = ResNet()
    net.load_state_dict(torch.jit.load(folder / "net.pt").state_dict())
    net.to(memory_format=memory_format)
    if "compiled" in flags:
        net.compile(dynamic=False)
    model = nn.parallel.DistributedDataParallel(
        net, broadcast_buffers=False, gradient_as_bucket_view=True, static_graph=True
    )
    optimizer = torch.optim.Adam(net.parameters(), lr=0.002, fused=True)
    (positions,) = torch.jit.load(folder / "positions.pt").state_dict().values()
    batch = positions.tensor_split(CORES)[dist.get_rank()]
    for _ in range(steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = ppo_loss(model, batch, memory_format)
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0:
            print(time.perf_counter() - start, loss.item())


def main(folder: str, steps: str, rank: str, *flags: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=Path(folder, "store").as_uri(), rank=int(rank), world_size=CORES)
    train(Path(folder), int(steps), list(flags))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
