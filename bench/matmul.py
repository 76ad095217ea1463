"""`python -m bench.matmul WORKLOAD` prints the FLOP/s of at::mm at the workload's sizes, on all cores at once."""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from bench.workloads import CORES, WORKLOADS, Workload

SECONDS = 0.7


def core_rate(workload: Workload, rows: int) -> float:
    """The median rate of a linear layer's three products: forward, input gradient and weight gradient."""
    torch.set_num_threads(1)
    x, dx = torch.randn(2, rows, workload.dim)
    y, dy = torch.randn(2, rows, workload.ffn)
    w, dw = torch.randn(2, workload.ffn, workload.dim)
    times = []
    deadline = time.perf_counter() + SECONDS
    while (start := time.perf_counter()) < deadline:
        torch.mm(x, w.T, out=y)
        torch.mm(dy, w, out=dx)
        dw.addmm_(dy.T, x)
        times.append(time.perf_counter() - start)
    return 6 * rows * workload.ffn * workload.dim / statistics.median(times)


def rate(workload: Workload) -> float:
    with ThreadPoolExecutor(CORES) as pool:
        return max(sum(pool.map(core_rate, [workload] * CORES, [rows] * CORES)) for rows in (512, 2048))


if __name__ == "__main__":
    print(rate(WORKLOADS[sys.argv[1]]))
