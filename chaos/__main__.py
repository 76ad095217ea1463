"""Injects seeded faults into one run in reproducible mode, resuming it in a new layout after each. Fails if a job
hangs, leaves anything behind, or ends with other weights than a run that was left alone."""

import argparse
import json
import math
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from chaos.hosts import Hosts, obstacle
from chaos.jobs import Job, wait_until

BRAID = Path(os.environ.get("BRAID_BIN_DIR", Path(__file__).parents[1] / "build" / "bin")) / "braid"
TIMEOUT = 5
JOB = f"""
model = {{architecture = "gpt2", dim = 24, layers = 4, heads = 4, vocabulary = 128, dropout = 0.1}}
data.path = "text"
training = {{seq_len = 16, global_batch = 12, microbatch = 2, reproducible = true}}
checkpoint.interval = 2
parallel = {{tp = 2, threads = 1, timeout = {TIMEOUT}}}
"""
# The seconds within which a job must have ended after each.
FAULTS = {"kill a rank": 5, "stop a rank": TIMEOUT + 5, "kill the launcher": 5}
PRIVILEGED_FAULTS = {"fill the disk": 20, "cut a link": TIMEOUT + 5}
# A job must get over these: it continues, or saves its last step, and exits with 0.
INTERRUPTIONS = ["hang up the terminal", "close the output", "suspend the job"]
DEGREES = [{"pp": 2, "dp_shard": 2}, {"pp": 2, "dp_replicate": 2}, {"pp": 2, "dp_shard": 3}, {"pp": 3, "dp_shard": 2}]
SCHEDULES = ["1F1B", "GPipe", "Interleaved1F1B", "ZBVZeroBubble", "ZB-H1"]


@dataclass
class Run:
    folder: Path
    name: str

    @property
    def output(self) -> Path:
        return self.folder / self.name

    def command(self, steps: int, keys: dict[str, object]) -> list[object]:
        options = [f"--{key}={value}" for key, value in keys.items()]
        return [
            BRAID,
            "train",
            self.folder / "job.toml",
            "--job.output",
            self.output,
            "--training.steps",
            steps,
            *options,
        ]

    def losses(self) -> list[tuple[int, float]]:
        file = self.output / "metrics.jsonl"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [(line["step"], line["loss"]) for line in map(json.loads, lines)]

    def finish(self, steps: int) -> bytes:
        """Trains to the end, and returns the weights."""
        with Job(self.command(steps, {"parallel.timeout": 60, "checkpoint.interval": steps})) as job:
            if job.wait(600) != [0]:
                raise AssertionError(job.stderr)
        model = self.folder / f"{self.name}-model"
        subprocess.run([BRAID, "export", self.output, model], check=True, stdout=subprocess.DEVNULL)
        return (model / "model.safetensors").read_bytes()


@contextmanager
def small_disk(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "chaos", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def inject(fault: str, job: Job, run: Run, hosts: Hosts | None, draw: random.Random, undo: ExitStack) -> str:
    """Returns what the job's message must say."""
    ranks = job.ranks()
    victim = draw.randrange(len(ranks))
    if fault == "kill the launcher":
        job.starters[0].kill()
        return ""
    if fault == "fill the disk":
        ballast = run.output / "checkpoints" / "ballast"
        undo.callback(ballast.unlink)
        # Again and again, since removing an old checkpoint makes room.
        while job.running():
            with suppress(OSError), ballast.open("ab") as file:
                file.write(bytes(16 << 20))
            time.sleep(0.01)
        return "No space left"
    if fault == "cut a link" and hosts:
        hosts.set_link(victim % hosts.count, up=False)
        undo.callback(hosts.set_link, victim % hosts.count, up=True)
        return "cut off"
    ranks[victim].send_signal(signal.SIGKILL if fault == "kill a rank" else signal.SIGSTOP)
    return f"rank {victim} "


def interrupt(fault: str, job: Job, run: Run, reader: BinaryIO, draw: random.Random) -> float:
    """Ends the job in a way that must lose nothing. Returns the seconds from the signal to the end."""
    launcher = job.starters[0]
    if fault == "close the output":
        reader.close()
    if fault == "suspend the job":
        if draw.choice(["Ctrl-Z", "a scheduler"]) == "Ctrl-Z":
            launcher.send_signal(signal.SIGTSTP)
        else:
            job.send_to_all(signal.SIGSTOP)
        time.sleep(TIMEOUT + 2)
        job.send_to_all(signal.SIGCONT)
    wanted = len(run.losses()) + 2
    wait_until(lambda: len(run.losses()) >= wanted or not job.running(), 120)
    if not job.running():
        raise AssertionError(f"the job has not continued\n{job.stderr}")
    start = time.monotonic()
    # A terminal that closes sends one SIGHUP, and its shell another.
    for number in [signal.SIGHUP] * 2 if fault == "hang up the terminal" else [signal.SIGINT]:
        launcher.send_signal(number)
        time.sleep(0.01)
    statuses = job.wait()
    if statuses != [0] or not (run.output / "checkpoints" / f"step-{len(run.losses())}").exists():
        raise AssertionError(f"expected a checkpoint of the last step, but got statuses {statuses} and\n{job.stderr}")
    return time.monotonic() - start


def break_job(fault: str, job: Job, run: Run, hosts: Hosts | None, draw: random.Random) -> float:
    """Ends the job by a failure that it must name. Returns the seconds that it took to end."""
    with ExitStack() as undo:
        start = time.monotonic()
        words = inject(fault, job, run, hosts, draw, undo)
        statuses = job.wait((FAULTS | PRIVILEGED_FAULTS)[fault])
        seconds = time.monotonic() - start
    lines = job.stderr.splitlines()
    one_each = len(lines) <= (hosts.count if hosts else 1) and all(words in line for line in lines)
    if 0 in statuses or not one_each or bool(lines) != bool(words):
        raise AssertionError(f"expected one message with '{words}', but got statuses {statuses} and\n{job.stderr}")
    return seconds


def disturb(fault: str, run: Run, hosts: Hosts | None, draw: random.Random) -> float:
    """Starts a job, and ends it by the fault. Returns the seconds that it took to end."""
    degrees = draw.choice(DEGREES)
    keys: dict[str, object] = {f"parallel.{axis}": degree for axis, degree in degrees.items()}
    keys["parallel.schedule"] = draw.choice(SCHEDULES)
    keys["parallel.backend"] = draw.choice(["auto", "auto", "gloo"])
    keys["checkpoint.async"] = draw.choice(["true", "false"])
    ranks = 2 * math.prod(degrees.values())
    spread = hosts if fault == "cut a link" else None
    places = [rank * spread.count // ranks for rank in range(ranks)] if spread else []
    wanted = len(run.losses()) + draw.randint(1, 3)
    pause = draw.uniform(0, 0.1)
    print(f"{fault}, with {keys}", end=": ", flush=True)

    # The job must not inherit an ignored signal, as SIGHUP is under nohup.
    command = ["env", "--default-signal", *run.command(10**6, keys)]
    ends = os.pipe()
    output = ends[1] if fault == "close the output" else None
    with (
        open(ends[0], "rb") as reader,
        open(ends[1], "wb"),
        Job(command, spread, places, output) as job,
    ):
        wait_until(lambda: len(run.losses()) >= wanted or not job.running(), 120)
        time.sleep(pause)
        if not job.running():
            raise AssertionError(f"the job has ended by itself, with the statuses {job.wait()}\n{job.stderr}")
        if fault in INTERRUPTIONS:
            seconds = interrupt(fault, job, run, reader, draw)
        else:
            seconds = break_job(fault, job, run, spread, draw)
    print(f"ended in {seconds:.1f} s, at step {len(run.losses())}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=100, help="how many to inject (100)")
    parser.add_argument("--seed", type=int, default=0, help="decides the faults, their victims and the layouts (0)")
    options = parser.parse_args()
    draw = random.Random(options.seed)
    kinds = [*FAULTS, *INTERRUPTIONS, *([] if obstacle() else PRIVILEGED_FAULTS)]
    if obstacle():
        print(f"leaving out {' and '.join(PRIVILEGED_FAULTS)}: {obstacle()}")
    faults = [kinds[i % len(kinds)] for i in range(options.faults)]
    draw.shuffle(faults)

    with tempfile.TemporaryDirectory(prefix="braid-chaos-") as name, ExitStack() as stack:
        folder = Path(name)
        (folder / "job.toml").write_text(JOB)
        (folder / "text").write_text("".join(draw.choices("abcdefgh ", k=20_000)))
        disturbed, calm = Run(folder, "disturbed"), Run(folder, "calm")
        hosts = None
        if not obstacle():
            stack.enter_context(small_disk(disturbed.output / "checkpoints"))
            hosts = stack.enter_context(Hosts(3))
        slowest: dict[str, float] = {}
        for number, fault in enumerate(faults, start=1):
            print(f"{number:3}", end=" ")
            slowest[fault] = max(slowest.get(fault, 0), disturb(fault, disturbed, hosts, draw))
        steps = len(disturbed.losses()) + 3
        if disturbed.finish(steps) != calm.finish(steps) or disturbed.losses() != calm.losses():
            sys.exit("the disturbed run has other weights or losses than the calm one")
    print("\n| Fault | Times | The job had ended within |\n|---|---|---|")
    for fault in kinds:
        if fault in slowest:
            timeout = f", with a timeout of {TIMEOUT}" * (fault in ("stop a rank", "cut a link"))
            print(f"| {fault} | {faults.count(fault)} | {slowest[fault]:.1f} s{timeout} |")
    print()
    print(f"After {len(faults)} faults, the weights and all {steps} losses equal the calm run's, bit for bit.")


if __name__ == "__main__":
    main()
