"""The training step of examples/self_play on two ranks, beside PyTorch's DDP over Gloo at its best setting."""

import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from bench import runs, tables
from bench.workloads import CORES

BATCH = 256
WARM_UP, TIMED_STEPS = 5, 40

BRAID = {
    "The example: synchronised batch norm, fast convolutions": ["sync-batch-norm", "fast-convolutions"],
    "Each rank's own batch norm, fast convolutions": ["fast-convolutions"],
    "Each rank's own batch norm, LibTorch's convolutions": [],
}
PEER = {
    "eager": [],
    "eager, channels-last": ["channels-last"],
    "compiled": ["compiled"],
    "compiled, channels-last": ["compiled", "channels-last"],
}


@dataclass(frozen=True)
class Steps:
    seconds: list[float]
    losses: list[float]

    @property
    def samples_per_second(self) -> float:
        return BATCH / statistics.median(self.seconds[WARM_UP:])


def run(commands: list[list[str]]) -> Steps:
    """Runs the commands side by side, and reads the steps that the first one prints."""
    environment = runs.ENVIRONMENT | {"OMP_NUM_THREADS": "1"}
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) for command in commands]
    try:
        outputs = [process.communicate(timeout=runs.TIMEOUT_SECONDS)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    if any(statuses := [process.returncode for process in processes]):
        raise runs.RunError(f"exit statuses {statuses} of {commands[0]}")
    seconds, losses = zip(*(map(float, line.split()) for line in outputs[0].splitlines()), strict=True)
    return Steps(list(seconds), list(losses))


def braid(folder: Path, flags: list[str], steps: int = WARM_UP + TIMED_STEPS, batch: int = BATCH) -> Steps:
    launcher = [runs.BIN / "braid", "launch", "-n", CORES, "--"]
    return run([[str(word) for word in (*launcher, runs.BIN / "bench_resnet", folder, steps, batch, *flags)]])


def peer(folder: Path, flags: list[str], steps: int = WARM_UP + TIMED_STEPS) -> Steps:
    (folder / "store").unlink(missing_ok=True)
    command = [sys.executable, "-Wignore::FutureWarning", "-m", "bench.resnet_peer", str(folder), str(steps)]
    return run([[*command, str(rank), *flags] for rank in range(CORES)])


def main() -> None:
    speeds: dict[str, list[float]] = {name: [] for name in (*BRAID, *PEER)}
    with tempfile.TemporaryDirectory(prefix="braid-bench-") as folder:
        for _ in range(runs.ROUNDS):
            for side, settings in ((braid, BRAID), (peer, PEER)):
                for name, flags in settings.items():
                    speeds[name].append(side(Path(folder), flags).samples_per_second)
    best = max(PEER, key=lambda name: statistics.median(speeds[name]))
    rows = [
        {
            "Side": "braid" if name in BRAID else "PyTorch",
            "Setting": name,
            "Samples/s": tables.summary(own, ",.0f"),
            "Over PyTorch's best": tables.ratio(a / b for a, b in zip(own, speeds[best], strict=True)),
        }
        for name, own in speeds.items()
    ]
    print(tables.table(rows))


if __name__ == "__main__":
    main()
