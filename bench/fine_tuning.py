"""configs/chat.toml beside TRL's SFTTrainer, in full and with LoRA.

TRL's setting is searched in short runs: first the way of batching, and then each further option on top of the fastest
setting so far. The settings that come close to the fastest then all run the whole job, and the best of them takes
turns with braid for three rounds. Every run begins with one step of warm-up.
"""

import argparse
import itertools
import json
import pickle
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import psutil

from bench import runs, tables
from bench.trl_job import FineTuning, TrlSetting
from bench.workloads import CORES

CONFIG = runs.ROOT / "configs" / "chat.toml"
CHATS = 200
TRIAL_CHATS = 24
TRIAL_NOISE = 0.05
TIE = 0.01  # Of TRL's whole runs that are this close to the fastest, the one with the least memory counts.
LORA_RANKS = {"in full": 0, "LoRA": 16}
BATCHINGS = [TrlSetting("single chats"), TrlSetting("packing"), TrlSetting("grouped by length", microbatch=4)]
OPTIONS: dict[str, Callable[[TrlSetting], TrlSetting]] = {
    "bfloat16": lambda setting: replace(setting, bfloat16=True),
    "ranks": lambda setting: replace(setting, ranks=CORES),
    "compiled": lambda setting: replace(setting, compiled=True),
}

Command = tuple[list[str], dict[str, str]]  # The arguments, and additions to the environment.


@dataclass(frozen=True)
class Measured:
    metrics: list[dict[str, float]]
    peak_memory_mb: float

    def per_second(self, key: str) -> float:
        """Over the steps after the first."""
        timed = self.metrics[1:]
        return sum(step[key] for step in timed) / sum(step["tokens"] / step["tokens_per_second"] for step in timed)


def peak_mb(processes: list[psutil.Popen]) -> float:
    """The sum of the peak resident sizes, which the kernel records, of the processes and their living children."""
    kilobytes = 0
    for process in processes:
        with suppress(psutil.Error, OSError):
            for member in (process, *process.children(recursive=True)):
                lines = Path(f"/proc/{member.pid}/status").read_text().splitlines()
                kilobytes += sum(int(line.split()[1]) for line in lines if line.startswith("VmHWM:"))
    return kilobytes / 1024


def measure(commands_in: Callable[[Path], list[Command]]) -> Measured:
    """Runs the commands that train into the subfolder "run" of a new folder."""
    with tempfile.TemporaryDirectory(prefix="braid-bench-") as name:
        folder = Path(name)
        with (folder / "log").open("w") as log:
            processes = [
                psutil.Popen(command, stdout=log, stderr=log, env=runs.ENVIRONMENT | added)
                for command, added in commands_in(folder)
            ]
        peak, deadline = 0.0, time.monotonic() + runs.TIMEOUT_SECONDS
        try:
            while None in (ends := [process.poll() for process in processes]) and not any(ends):
                if time.monotonic() > deadline:
                    break
                peak = max(peak, peak_mb(processes))
                time.sleep(1)  # Listing the processes takes a core from the run.
        finally:
            for process in processes:
                if process.poll() is None:
                    process.kill()
        if any(statuses := [process.wait() for process in processes]):
            raise runs.RunError(f"exit statuses {statuses}\n{(folder / 'log').read_text(errors='replace')[-3000:]}")
        lines = map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines())
        return Measured([line for line in lines if "tokens_per_second" in line], peak)


def run_braid(job: FineTuning) -> Measured:
    """configs/chat.toml, cut short, and like TRL's run without validation or a checkpoint."""
    keys = {
        "model.path": job.model,
        "data.path": job.chats,
        "training.steps": job.steps,
        "lora.rank": job.lora_rank,
        "validation.fraction": 0,
        "checkpoint.interval": 0,
    }
    command = [str(runs.BIN / "braid"), "train", str(CONFIG), *(f"--{key}={value}" for key, value in keys.items())]
    return measure(lambda folder: [([*command, f"--job.output={folder / 'run'}"], {})])


def run_trl(job: FineTuning, setting: TrlSetting) -> Measured:
    def commands_in(folder: Path) -> list[Command]:
        (folder / "job.pickle").write_bytes(pickle.dumps((job, setting)))
        command = [sys.executable, "-m", "bench.trl_peer", str(folder)]
        shared = {"OMP_NUM_THREADS": str(CORES // setting.ranks), "HF_HUB_DISABLE_TELEMETRY": "1"}
        if setting.ranks == 1:
            return [(command, shared)]
        with socket.create_server(("127.0.0.1", 0)) as server:
            shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
        shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(setting.ranks))
        return [(command, shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))) for rank in range(setting.ranks)]

    return measure(commands_in)


def write_trial_chats(source: Path, target: Path) -> None:
    """Writes the chats whose lengths are nearest to the mean. A trial sees too few chats for lengths to even out."""
    import pyarrow.parquet  # Imported first, it would load a libstdc++ that is too old for the tests' PyTorch.

    table = pyarrow.parquet.read_table(source)
    lengths = [len(str(chat)) for chat in table.to_pylist()]
    mean = statistics.mean(lengths)
    nearest = sorted(range(len(lengths)), key=lambda index: abs(lengths[index] - mean))[:TRIAL_CHATS]
    pyarrow.parquet.write_table(table.take(nearest), target)


def search(job: FineTuning) -> dict[TrlSetting, float]:
    """Returns the tokens a second of each setting that was tried. A trial times one step of about one sample's tokens,
    without the optimiser, which all settings share."""
    speeds: dict[TrlSetting, float] = {}

    def try_out(setting: TrlSetting) -> None:
        step = run_trl(replace(job, batch_tokens=job.seq_len, steps=2), setting).metrics[-1]
        speeds[setting] = step["tokens"] / step["seconds_in_passes"]
        print(f"TRL, LoRA rank {job.lora_rank} ({setting}): {speeds[setting]:,.0f} tokens/s", file=sys.stderr)

    for setting in BATCHINGS:
        try_out(setting)
    for name, with_option in OPTIONS.items():
        if name != "bfloat16" or runs.has_bfloat16_products():
            try_out(with_option(max(speeds, key=speeds.__getitem__)))
    return speeds


def recorded_lines() -> list[str]:
    return "".join(tables.section("fine-tuning").findall(tables.PAGE.read_text())).splitlines()


def recorded_setting(training: str) -> TrlSetting:
    """The setting in that row of the page's table."""
    settings = list(BATCHINGS)
    for with_option in OPTIONS.values():
        settings += [with_option(setting) for setting in settings]
    for line, setting in itertools.product(recorded_lines(), settings):
        if line.startswith(f"| {training} |") and line.endswith(f"| {setting} |"):
            return setting
    sys.exit(f"{tables.PAGE} has no setting of TRL for '{training}'; run the benchmark without --no-search")


def row(training: str, rounds: list[tuple[Measured, Measured]], setting: TrlSetting) -> dict[str, str]:
    """Each round has braid's run and TRL's."""

    def compared(figure: Callable[[Measured], float]) -> str:
        sides = (tables.median(map(figure, side), ",.0f") for side in zip(*rounds, strict=True))
        return f"{' and '.join(sides)}: {tables.ratio(figure(ours) / figure(theirs) for ours, theirs in rounds)}"

    return {
        "Training": training,
        "Trained tokens/s": compared(lambda run: run.per_second("trained_tokens")),
        "All tokens/s": compared(lambda run: run.per_second("tokens")),
        "Peak memory, MB": compared(lambda run: run.peak_memory_mb),
        "TRL's setting": str(setting),
    }


def chat_job(chats: Path, steps: int) -> FineTuning:
    """The job of configs/chat.toml."""
    config = tomllib.loads(CONFIG.read_text())
    seq_len, samples = config["training"]["seq_len"], config["training"]["global_batch"]
    return FineTuning(config["model"]["path"], chats, seq_len, samples * seq_len, config["optimizer"]["lr"], 0, steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-search", action="store_true", help="run TRL only at the settings in docs/performance.md")
    parser.add_argument("--steps", type=int, default=3, help="timed steps in a run (3)")
    options = parser.parse_args()
    rows, trials = [], []
    with tempfile.TemporaryDirectory(prefix="braid-bench-") as name:
        chats, trial_chats = Path(name) / "chats.parquet", Path(name) / "trial.parquet"
        subprocess.run([sys.executable, runs.ROOT / "scripts" / "make_chats.py", chats, f"--count={CHATS}"], check=True)
        write_trial_chats(chats, trial_chats)
        for training, lora_rank in LORA_RANKS.items():
            job = replace(chat_job(chats, steps=1 + options.steps), lora_rank=lora_rank)
            if options.no_search:
                finalists = [recorded_setting(training)]
                trials += [line for line in recorded_lines() if line.startswith(f"- TRL's trials, {training},")]
            else:
                speeds = search(replace(job, chats=trial_chats))
                finalists = [key for key, speed in speeds.items() if speed >= (1 - TRIAL_NOISE) * max(speeds.values())]
                trials.append(
                    f"- TRL's trials, {training}, in tokens/s: "
                    + "; ".join(f"{key}: {speed:,.0f}" for key, speed in speeds.items())
                    + "."
                )
            theirs = {setting: run_trl(job, setting) for setting in finalists}
            fastest = max(run.per_second("tokens") for run in theirs.values())
            tied = [setting for setting, run in theirs.items() if run.per_second("tokens") >= (1 - TIE) * fastest]
            best = min(tied, key=lambda setting: theirs[setting].peak_memory_mb)
            rounds = [(run_braid(job), theirs[best])]
            rounds += [(run_braid(job), run_trl(job, best)) for _ in range(runs.ROUNDS - 1)]
            rows.append(row(training, rounds, best))
    versions = ", ".join(f"{package} {version(package)}" for package in ("trl", "transformers", "peft"))
    print(f"{versions}. `--steps {options.steps}`.\n", tables.table(rows), *trials, sep="\n")


if __name__ == "__main__":
    main()
