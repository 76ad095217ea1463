"""Runs one job with braid or with the peer, and measures both in the same way.

A job has warm-up steps and timed steps. Memory is sampled only during the last step of the warm-up, because reading it
takes time from the ranks.
"""

import json
import os
import pickle
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from bench.workloads import CORES, LEARNING_RATE, ROPE_THETA, Job

ROOT = Path(__file__).resolve().parents[1]
BIN = Path(os.environ.get("BRAID_BIN_DIR", ROOT / "build" / "bin"))
TIMEOUT_SECONDS = 1800
ROUNDS = 3

ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(ROOT),
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHINDUCTOR_CACHE_DIR": os.environ.get("TORCHINDUCTOR_CACHE_DIR", str(ROOT / "build" / "inductor")),
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # a pool of idle compilers would count as the peer's memory
}

# Writes what a job needs into its folder, and returns the commands that train it into the subfolder "run".
Trainer = Callable[[Job, Path], list[list[str]]]


class RunError(Exception):
    pass


@dataclass(frozen=True)
class Result:
    metrics: list[dict[str, float]]
    peak_memory_mb: float
    warm_up: int

    @property
    def tokens_per_second(self) -> float:
        return statistics.median(step["tokens_per_second"] for step in self.metrics[self.warm_up :])


def braid(job: Job, folder: Path) -> list[list[str]]:
    workload, layout = job.workload, job.layout
    parallel = {"threads": max(CORES // layout.ranks, 1), layout.axis: layout.degree}
    least_traffic = {} if job.setting.lean else {"accumulation": "unsharded", "reshard_after_forward": False}
    sizes = {key: getattr(workload, key) for key in ("dim", "layers", "heads", "kv_heads", "ffn", "vocabulary")}
    sections: dict[str, dict[str, object]] = {
        "job": {"output": "run", "device": job.device},
        "model": {**sizes, "tie_embeddings": workload.tied, "rope_theta": ROPE_THETA, **job.model_keys},
        "checkpoint": {} if job.saves else {"interval": 0},
        "trace": {"steps": []},
        "data": {"path": "tokens.npy", "shuffle": False},
        "training": {
            "steps": job.steps,
            "seq_len": workload.seq_len,
            "global_batch": workload.global_batch,
            "microbatch": job.setting.microbatch,
            "dtype": job.dtype,
            "reproducible": job.reproducible,
        },
        "optimizer": {"lr": LEARNING_RATE, "name": job.optimizer},
        "parallel": {**parallel, **least_traffic, **({"schedule": layout.schedule} if layout.schedule else {})},
    }
    with (folder / "job.toml").open("w") as file:
        for section, keys in sections.items():
            file.writelines(f"{section}.{key} = {json.dumps(value)}\n" for key, value in keys.items())
    return [[str(BIN / "braid"), "train", str(folder / "job.toml")]]


def peer(job: Job, folder: Path) -> list[list[str]]:
    (folder / "job.pickle").write_bytes(pickle.dumps(job))
    (folder / "run").mkdir()
    return [[sys.executable, "-m", "bench.peer", str(folder), str(rank)] for rank in range(job.layout.ranks)]


def hardware() -> str:
    cpu = Path("/proc/cpuinfo").read_text()
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", cpu, re.MULTILINE))
    name = fields.get("model name", platform.machine())
    if "cpu family" in fields:  # A virtual machine may give every generation one name.
        name += f" (family {fields['cpu family']}, model {fields['model']})"
    version = subprocess.check_output([BIN / "braid", "--version"], text=True).splitlines()
    return f"Two cores: {name}; {version[1]}; {version[-1]}."


def has_bfloat16_products() -> bool:
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())


def own_text() -> str:
    """braid's code and docs, as a corpus."""
    folders = ("include", "src", "trainer", "docs", "tests")
    sources = sorted(path for name in folders for path in (ROOT / name).rglob("*"))
    return "".join(path.read_text() for path in sources if path.suffix in (".h", ".cpp", ".md", ".py"))


def memory_mb(processes: list[psutil.Process]) -> float:
    """The sum of the proportional set sizes, in which a page that several processes share counts once."""
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 2**20


def watch(processes: list[psutil.Popen], metrics: Path, step: int) -> float:
    """Waits until all of the processes have ended or one has failed. Returns the peak memory of that `step`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    peak = 0.0
    while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
        if time.monotonic() > deadline:
            break
        finished = metrics.read_text().count("\n") if metrics.exists() else 0
        if finished == step - 1:
            with suppress(psutil.Error):
                family = [member for process in processes for member in (process, *process.children(recursive=True))]
                peak = max(peak, memory_mb(family))
        time.sleep(0.03 if finished == step - 1 else 0.1)
    return peak


def write_tokens(job: Job, folder: Path) -> None:
    count = job.steps * job.workload.global_batch * job.workload.seq_len + 1
    np.save(folder / "tokens.npy", np.random.default_rng(0).integers(job.workload.vocabulary, size=count))


def run(trainer: Trainer, job: Job) -> Result:
    with tempfile.TemporaryDirectory(prefix="braid-bench-") as name:
        folder = Path(name)
        log, metrics = folder / "log", folder / "run" / "metrics.jsonl"
        write_tokens(job, folder)
        environment = ENVIRONMENT | {"OMP_NUM_THREADS": str(max(CORES // job.layout.ranks, 1))}
        with log.open("w") as output:
            processes = [
                psutil.Popen(command, stdout=output, stderr=output, env=environment) for command in trainer(job, folder)
            ]
        try:
            peak = watch(processes, metrics, job.warm_up)
        finally:
            for process in processes:
                if process.poll() is None:
                    process.kill()
        if any(statuses := [process.wait() for process in processes]):
            raise RunError(f"exit statuses {statuses}\n{log.read_text(errors='replace')[-3000:]}")
        return Result([json.loads(line) for line in metrics.read_text().splitlines()], peak, job.warm_up)


def speeds_over(base: Job, jobs: Mapping[str, Job]) -> dict[str, list[float]]:
    """braid's speed in each job, over its mean speed in the runs of `base` just before and just after."""
    ratios: dict[str, list[float]] = {name: [] for name in jobs}
    before = run(braid, base).tokens_per_second
    for _ in range(ROUNDS):
        for name, job in jobs.items():
            own, after = run(braid, job).tokens_per_second, run(braid, base).tokens_per_second
            ratios[name].append(own / statistics.mean((before, after)))
            before = after
    return ratios
