"""The runs that faults are injected into. A run keeps its tp, cp and ep, which its bits depend on."""

import json
import math
import os
import random
import subprocess
from dataclasses import dataclass
from pathlib import Path

from chaos.jobs import Job

BIN = Path(os.environ.get("BRAID_BIN_DIR", Path(__file__).parents[1] / "build" / "bin"))
INTERVAL = 4
COMMON = f"""
validation = {{fraction = 0.05, interval = 5, samples = 4}}
checkpoint.interval = {INTERVAL}
trace.steps = []
[training]
seq_len = 16
global_batch = 8
microbatch = 2
reproducible = true
"""
SCHEDULES = ["1F1B", "GPipe", "Interleaved1F1B", "ZBVZeroBubble", "ZB-H1"]
Keys = dict[str, object]


@dataclass(frozen=True)
class Recipe:
    name: str
    job: str
    fixed: dict[str, int]
    degrees: list[tuple[int, int, int]]
    """The choices of pp, dp_replicate and dp_shard."""


RECIPES = [
    Recipe(
        "tp",
        """
        model = {architecture = "gpt2", dim = 24, layers = 4, heads = 4, vocabulary = 128, dropout = 0.1}
        data.path = "one"
        """
        + COMMON,
        {"tp": 2},
        [(2, 2, 1), (1, 2, 2), (1, 3, 1), (3, 2, 1), (2, 1, 2), (2, 1, 3)],
    ),
    Recipe(
        "cp-ep",
        """
        model = {architecture = "deepseek_v3", dim = 24, layers = 3, heads = 2, vocabulary = 128, experts = 4}
        data = {path = ["one", "two"], weights = [3, 1]}
        optimizer.name = "muon"
        """
        + COMMON
        + "z_loss = 1e-3\nskip_bad_steps = true\nspike_factor = 1.2\n",
        {"cp": 2, "ep": 2},
        [(2, 2, 1), (1, 2, 2), (1, 3, 1), (1, 2, 1), (2, 1, 2)],
    ),
    Recipe(
        "tp-cp-ep",
        """
        model = {architecture = "mixtral", dim = 16, layers = 2, heads = 4, vocabulary = 128, experts = 4}
        data = {path = ["one", "two"], weights = [1, 2]}
        optimizer.name = "muon"
        """
        + COMMON,
        {"tp": 2, "cp": 2, "ep": 2},
        [(2, 2, 1), (2, 2, 1), (1, 2, 1), (1, 2, 2), (2, 1, 1), (2, 2, 2)],
    ),
]


@dataclass(frozen=True)
class Layout:
    keys: Keys
    ranks: int
    replicas: int

    @staticmethod
    def draw(recipe: Recipe, draw: random.Random, *, needs_replicas: bool) -> "Layout":
        pp, replicas, shards = draw.choice([one for one in recipe.degrees if one[1] > 1 or not needs_replicas])
        keys: Keys = {"parallel.pp": pp, "parallel.dp_replicate": replicas, "parallel.dp_shard": shards}
        keys["parallel.schedule"] = draw.choice(SCHEDULES) if pp > 1 else "1F1B"
        ranks = pp * replicas * shards * ranks_of_a_replica(recipe)
        keys["parallel.backend"] = draw.choice(["auto", "auto", "gloo"])
        keys["checkpoint.async"] = draw.choice(["true", "false"])
        return Layout(keys, ranks, replicas)


def ranks_of_a_replica(recipe: Recipe) -> int:
    """Without a pipeline or dp_shard."""
    return math.prod(degree for axis, degree in recipe.fixed.items() if axis != "ep")


def write_inputs(folder: Path, draw: random.Random) -> None:
    for name, letters in (("one", "abcdefgh "), ("two", "stuvwxyz\n")):
        (folder / name).write_text("".join(draw.choices(letters, k=20_000)))
    for recipe in RECIPES:
        (folder / f"{recipe.name}.toml").write_text(recipe.job)


@dataclass
class Run:
    recipe: Recipe
    folder: Path
    name: str

    @property
    def output(self) -> Path:
        return self.folder / f"{self.recipe.name}-{self.name}"

    @property
    def checkpoints(self) -> Path:
        return self.output / "checkpoints"

    def command(self, keys: Keys, steps: int = 10**6) -> list[object]:
        fixed: Keys = {f"parallel.{axis}": degree for axis, degree in self.recipe.fixed.items()}
        every = fixed | {"job.output": self.output, "training.steps": steps, "parallel.threads": 1} | keys
        job = self.folder / f"{self.recipe.name}.toml"
        return [BIN / "braid", "train", job, *(f"--{key}={value}" for key, value in every.items())]

    def logged(self) -> int:
        """The last step that has a whole line in the metrics."""
        try:
            with (self.output / "metrics.jsonl").open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - 4096))
                lines = file.read().split(b"\n")[:-1]
        except FileNotFoundError:
            return 0
        return int(json.loads(lines[-1])["step"]) if lines else 0

    def saved(self) -> int:
        return max((int(path.name.removeprefix("step-")) for path in self.checkpoints.glob("step-*")), default=0)

    def leftovers(self) -> list[str]:
        return [path.name for path in self.checkpoints.glob("*") if not path.name.startswith("step-")]

    def numbers(self) -> list[list[object]]:
        lines = map(json.loads, (self.output / "metrics.jsonl").read_text().splitlines())
        return [
            [line.get(key) for key in ("step", "loss", "grad_norm", "validation_loss", "skipped")] for line in lines
        ]

    def finish(self, steps: int) -> bytes:
        """Trains to the end, and returns the weights."""
        with Job(self.command({"checkpoint.interval": steps}, steps)) as job:
            if job.wait(1800) != [0]:
                raise AssertionError(job.stderr)
        model = self.output.with_suffix(".model")
        subprocess.run([BIN / "braid", "export", self.output, model], check=True, stdout=subprocess.DEVNULL)
        return (model / "model.safetensors").read_bytes()
