"""Times braid's checkpoints beside torch.distributed.checkpoint's: `small` with AdamW's state, sharded over two ranks.

Both flush every file to the disk before a save counts as done, and both load from the page cache.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import async_save, save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from bench import runs
from bench.llama import llama
from bench.workloads import CORES, WORKLOADS

ROUNDS = 5


def timed(action: Callable[..., Any], *args: Any, **keywords: Any) -> tuple[float, Any]:
    dist.barrier()
    start = time.perf_counter()
    result = action(*args, **keywords)
    dist.barrier()
    return time.perf_counter() - start, result


def peer_rank(folder: Path, rank: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=CORES)
    background = dist.new_group()
    model, mesh = llama(WORKLOADS["small"]), init_device_mesh("cpu", (CORES,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    for index in range(ROUNDS):
        saving, _ = timed(save, state, storage_writer=FileSystemWriter(folder / str(index), sync_files=True))
        loading, _ = timed(load, state, checkpoint_id=folder / str(index))
        pause, future = timed(async_save, state, checkpoint_id=folder / f"async-{index}", process_group=background)
        future.result()
        if rank == 0:
            print(saving, loading, pause)
    dist.destroy_process_group()


def medians(commands: Callable[[str], list[list[str]]]) -> list[float]:
    with tempfile.TemporaryDirectory(prefix="braid-bench-") as folder:
        ranks = [
            subprocess.Popen(command, stdout=subprocess.PIPE, env=runs.ENVIRONMENT) for command in commands(folder)
        ]
        lines = b"".join(rank.communicate(timeout=runs.TIMEOUT_SECONDS)[0] for rank in ranks).splitlines()
    if any(rank.returncode for rank in ranks):
        raise runs.RunError(f"exit statuses {[rank.returncode for rank in ranks]}")
    return [statistics.median(map(float, column)) for column in zip(*map(bytes.split, lines), strict=True)]


def main() -> None:
    ours = medians(lambda folder: [[str(runs.BIN / "checkpoint_timing"), folder, str(ROUNDS)]])
    theirs = medians(lambda folder: [[sys.executable, "-m", "bench.checkpoints", folder, str(r)] for r in range(CORES)])
    print("| | braid, ms | PyTorch, ms | Speed |\n|---|---|---|---|")
    for name, one, other in zip(("save", "load", "asynchronous pause"), ours, theirs, strict=True):
        print(f"| {name} | {1e3 * one:.0f} | {1e3 * other:.0f} | {other / one:.1f}× |")


if __name__ == "__main__":
    peer_rank(Path(sys.argv[1]), int(sys.argv[2])) if len(sys.argv) > 1 else main()
