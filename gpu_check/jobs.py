"""The checks that run the braid program, with a process for each rank."""

import ipaddress
import json
import os
import random
import re
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from gpu_check.machine import Machine
from gpu_check.runner import CheckError, Process, Trial

SCHEDULES = ["GPipe", "1F1B", "ZB-H1", "LoopedBFS", "Interleaved1F1B"]
SCHEDULES += ["InterleavedZeroBubble", "ZBVZeroBubble", "DualPipeV", "V-Half"]
AXES = [
    "training.dtype=float32",
    "training.dtype=bfloat16 training.recompute=selective",
    "parallel.dp_replicate=2",
    "parallel.dp_shard=2 training.dtype=bfloat16 training.recompute=full",
    "parallel.dp_replicate=2 parallel.dp_shard=2",
    "parallel.tp=2 parallel.sequence_parallel=false",
    "parallel.tp=2 parallel.sequence_parallel=true model.architecture=gpt2 model.dropout=0.1",
    "parallel.tp=2 model.architecture=olmo3 model.sliding_window=9 model.rope_scaling=yarn",
    "parallel.dp_shard=2 model.architecture=gemma2 model.sliding_window=9",
    "training.dtype=bfloat16 model.architecture=gemma3_text model.sliding_window=9",
    "training.dtype=bfloat16 model.architecture=qwen3 parallel.dp_shard=2 optimizer.offload=true",
    "training.dtype=bfloat16 training.reproducible=true parallel.tp=2",
    "training.dtype=bfloat16 data.path=pairs.jsonl",
    "lora.rank=8 lora.dropout=0.1 parallel.tp=2",
    "lora.rank=8 training.dtype=bfloat16 parallel.pp=2 parallel.dp_shard=2",
    "parallel.pp=2 parallel.split_mode=tracer",
    "parallel.pp=2 parallel.dp_shard=2 parallel.tp=2 model.tie_embeddings=true",
    "parallel.cp=2 model.architecture=gemma2 model.sliding_window=9",
    "parallel.cp=2 training.dtype=bfloat16 data.path=pairs.jsonl",
    "parallel.dp_shard=2 parallel.ep=2 model.architecture=mixtral model.experts=5",
    "parallel.cp=2 parallel.ep=2 parallel.tp=2 model.architecture=deepseek_v3 model.experts=8 training.dtype=bfloat16",
]
LAYOUTS = AXES + [f"parallel.pp=4 parallel.schedule={name}" for name in SCHEDULES]

JOB = """
model = {dim = 64, layers = 6, heads = 4}
training = {seq_len = 32, global_batch = 8, steps = 3, dtype = "float32"}
data.path = "text"
job.output = "run"
parallel = {timeout = 60, threads = 1}
"""


class Jobs:
    """With `across`, ranks talk as those of a cluster do: through NCCL on GPUs, and through Gloo on the CPU."""

    def __init__(self, machine: Machine, *, across: bool = False) -> None:
        self.machine, self.across = machine, across

    def command(self, trial: Trial, verb: str, layout: str, wrapper: tuple[str, ...] = ()) -> list[object]:
        (trial.folder / "text").write_text("".join(random.Random(0).choices("abcdefgh ", k=20_000)))
        (trial.folder / "job.toml").write_text(JOB)
        keys = dict(key.split("=") for key in layout.split()) | {"job.device": self.machine.device}
        if "data.path" in keys:
            keys["data.path"] = str(trial.folder / keys["data.path"])
            pairs = ({"prompt": f"{number}^2=", "completion": str(number**2)} for number in range(300))
            Path(keys["data.path"]).write_text("\n".join(map(json.dumps, pairs)))
        ranks = 1
        for axis in ("pp", "dp_replicate", "dp_shard", "cp", "tp"):
            ranks *= int(keys.get(f"parallel.{axis}", 1))
        if self.across:
            keys["parallel.backend"] = "nccl" if self.machine.gpus else "gloo"
        if self.across and ranks > len(self.machine.gpus):
            # NCCL refuses two ranks on one GPU unless it takes them to be on different hosts.
            wrapper = ("sh", "-c", 'NCCL_HOSTID=rank-$RANK exec "$@"', "sh", *wrapper)
        braid = self.machine.programs / "braid"
        launcher = [braid, "launch", "-n", ranks, "--", *wrapper] if wrapper else []
        return [*launcher, braid, verb, trial.folder / "job.toml", *(f"--{key}={value}" for key, value in keys.items())]

    def verify(self, layout: str, trial: Trial) -> None:
        trial.run(*self.command(trial, "verify", layout), NCCL_DEBUG="WARN")

    def plan(self, trial: Trial) -> None:
        trial.run(*self.command(trial, "plan", "parallel.auto=2"))

    def losses(self, trial: Trial, run: str, *layouts: str) -> list[float]:
        """The losses of a run that is started in each of the layouts in turn."""
        for layout in layouts:
            trial.run(*self.command(trial, "train", layout), f"--job.output={trial.folder / run}")
        return [json.loads(line)["loss"] for line in (trial.folder / run / "metrics.jsonl").read_text().splitlines()]

    def resume_in_another_layout(self, trial: Trial) -> None:
        whole = self.losses(trial, "whole", "training.steps=6")
        resumed = self.losses(trial, "resumed", "parallel.dp_shard=2", "parallel.pp=2 training.steps=6")
        if len(resumed) != len(whole) or not all(abs(a - b) < 1e-4 for a, b in zip(whole, resumed, strict=True)):
            raise CheckError(f"the resumed run has the losses {resumed}, and the whole one {whole}")

    def reproduce(self, trial: Trial) -> None:
        job = "training.reproducible=true training.dtype=bfloat16 training.seq_len=512 training.steps="
        whole = self.losses(trial, "whole", job + "6")
        layouts = (job + "2 parallel.dp_shard=2", job + "4 parallel.pp=2", job + "6 optimizer.offload=true")
        if (resumed := self.losses(trial, "resumed", *layouts)) != whole:
            raise CheckError(f"the resumed run has the losses {resumed}, and the whole one {whole}")

    def sanitize(self, layout: str, trial: Trial) -> None:
        wrapper = sanitizer_command(self.machine, "memcheck")
        run_sanitized(trial, self.command(trial, "train", f"{layout} model.layers=2 parallel.timeout=200", wrapper))

    def lose_a_rank(self, loss: signal.Signals, trial: Trial) -> None:
        """The job must listen on loopback alone, and must end with a message that names the rank."""
        layout = "parallel.pp=2 training.steps=1000000 parallel.timeout=" + ("20" if self.machine.gpus else "5")
        with trial.start(*self.command(trial, "train", layout)) as job:
            metrics = trial.folder / "run" / "metrics.jsonl"
            while not metrics.exists() or metrics.read_text().count("\n") < 3:
                if not job.running():
                    job.wait()
                    raise CheckError("the job ended by itself")
                time.sleep(0.05)
            if exposed := [address for address in listeners(job) if not address.is_loopback]:
                raise CheckError(f"the job listens on {exposed[0]}")
            os.kill(max(member for member in job.family() if b"RANK=1" in variables_of(member)), loss)
            if "rank 1" not in job.wait(status=1).rpartition("braid: ")[2]:
                raise CheckError("the job's message does not name rank 1")


def sanitizer_command(machine: Machine, tool: str) -> tuple[str, ...]:
    # CUDA's libraries probe the driver with calls that may fail. LibTorch checks the calls that matter.
    options = (f"--tool={tool}", "--report-api-errors=no", "--error-exitcode=1")
    # The other tools are slow, and are for braid's own kernels.
    return (str(machine.sanitizer), *options, *["--kernel-name", "kns=braid"] * (tool != "memcheck"))


def run_sanitized(trial: Trial, command: list[object]) -> None:
    # Without the cache, every tensor is an allocation of its own, whose bounds the sanitizer knows.
    output = trial.run(*command, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    if not re.search("SUMMARY: 0 (errors|hazards)", output):
        raise CheckError("compute-sanitizer gave no summary")


def variables_of(process: int) -> list[bytes]:
    return Path(f"/proc/{process}/environ").read_bytes().split(b"\0")


def listeners(job: Process) -> list[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    sockets = set()
    for descriptor in (file for member in job.family() for file in Path(f"/proc/{member}/fd").iterdir()):
        with suppress(OSError):
            sockets.add(os.readlink(descriptor))
    addresses = []
    for table in Path("/proc/net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] == "0A" and f"socket:[{row[9]}]" in sockets:
                digits = row[1].partition(":")[0]
                words = (int(digits[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(digits), 8))
                addresses.append(ipaddress.ip_address(b"".join(words)))
    return addresses
