"""What is measured: the models, the layouts, and the settings that each side may choose from."""

from dataclasses import dataclass, field, replace
from pathlib import Path

CORES = 2
DTYPES = ("float32", "bfloat16")
LEARNING_RATE = 3e-4
ROPE_THETA = 500000.0


@dataclass(frozen=True)
class Workload:
    """A Llama, trained with AdamW and clipping, and how its table is measured."""

    name: str
    dim: int
    layers: int
    heads: int
    kv_heads: int
    ffn: int
    vocabulary: int
    seq_len: int
    global_batch: int
    microbatch: int = 1
    tied: bool = False
    layouts: tuple[str, ...] = ("ddp", "fsdp")
    has_peer: bool = True
    # The first step makes the optimiser's state, and the second is the first to touch all of the memory.
    warm_up: int = 2
    timed_steps: int = 1

    @property
    def parameters(self) -> int:
        layer = self.dim * (2 * self.dim + 2 * self.kv_heads * self.head_dim + 3 * self.ffn + 2)
        return self.layers * layer + self.dim * (self.vocabulary * (1 if self.tied else 2) + 1)

    @property
    def head_dim(self) -> int:
        return self.dim // self.heads

    @property
    def flop_per_token(self) -> int:
        """Forward and backward, counting only the causal half of attention."""
        layer = self.dim * (2 * self.dim + 2 * self.kv_heads * self.head_dim + 3 * self.ffn + self.seq_len)
        return 6 * (self.layers * layer + self.dim * self.vocabulary)


@dataclass(frozen=True)
class Layout:
    """How the cores are used. `axis` is a key of a job file's [parallel] section, and is given all of them."""

    name: str
    axis: str
    schedule: str = ""
    degree: int = CORES

    @property
    def ranks(self) -> int:
        return 1 if self.axis == "threads" else self.degree


@dataclass(frozen=True)
class Setting:
    """The choices that change a layout's speed and not its result. braid takes only `microbatch` and `lean`."""

    microbatch: int
    compiled: bool = False
    sequence_parallel: bool = False
    onednn: bool = False  # whether float32 linear layers run on oneDNN in place of MKL
    split: tuple[int, ...] = ()  # the number of blocks in each pipeline stage
    lean: bool = False  # whether FSDP gathers and reduces for each microbatch

    def __str__(self) -> str:
        words = [f"microbatch {self.microbatch}"]
        words += (
            ["compiled"] * self.compiled + ["sequence parallel"] * self.sequence_parallel + ["oneDNN"] * self.onednn
        )
        words += ["split " + "+".join(map(str, self.split))] * bool(self.split)
        return ", ".join(words)


@dataclass(frozen=True)
class Job:
    workload: Workload
    layout: Layout
    setting: Setting
    steps: int
    reproducible: bool = False  # braid's alone
    weights: Path | None = None  # the peer's alone: the model.safetensors of `braid export` to start from
    warm_up: int = 2
    dtype: str = "float32"
    device: str = "cpu"
    saves: bool = False  # braid's alone
    optimizer: str = "adamw"  # braid's alone
    model_keys: dict[str, object] = field(default_factory=dict)  # braid's alone: more keys of the section `model`


LAYOUTS = {
    layout.name: layout
    for layout in (
        Layout("threads", "threads"),
        Layout("ddp", "dp_replicate"),
        Layout("fsdp", "dp_shard"),
        Layout("tp", "tp"),
        Layout("1f1b", "pp", "1F1B"),
        Layout("interleaved", "pp", "Interleaved1F1B"),
        Layout("zbv", "pp", "ZBVZeroBubble"),
    )
}

SMOLLM2 = Workload("135m", 576, 30, 9, 3, ffn=1536, vocabulary=49152, seq_len=512, global_batch=8, tied=True)
SMALL = Workload("small", 512, 8, 8, 4, ffn=1536, vocabulary=8192, seq_len=512, global_batch=8)
DEBUG = Workload("debug", 256, 8, 16, 16, ffn=768, vocabulary=2048, seq_len=256, global_batch=16, microbatch=2)


def with_long_samples(workload: Workload) -> Workload:
    """One sample for each rank. A step is so long that touching new memory hardly slows it."""
    return replace(workload, name=f"{workload.name}-long", seq_len=4096, global_batch=CORES, has_peer=False, warm_up=1)


WORKLOADS = {
    workload.name: workload
    for workload in (
        SMOLLM2,
        replace(SMALL, timed_steps=2),
        replace(DEBUG, layouts=tuple(LAYOUTS), timed_steps=4),
        with_long_samples(SMOLLM2),
        with_long_samples(SMALL),
    )
}


def microbatch_sizes(workload: Workload, layout: Layout) -> list[int]:
    """The candidates, with the one that has been fastest for the peer first."""
    base = workload.microbatch
    if layout.schedule:
        return [base, max(base // 2, 1), 2 * base]
    # Each microbatch of the peer makes whole gradients of the embedding and the head, which a large vocabulary feels.
    first = 4 if layout.axis == "dp_shard" else 2 if workload.vocabulary > 16 * workload.ffn else 1
    sizes = dict.fromkeys(factor * base for factor in (first, 1, 2, 4))
    return [size for size in sizes if size * CORES <= workload.global_batch]


def braid_settings(workload: Workload, layout: Layout) -> list[Setting]:
    """The candidates, the best known one first."""
    sizes = microbatch_sizes(workload, layout)
    best = min(sizes) if layout.schedule else min(2 * workload.microbatch, max(sizes))
    return [Setting(size) for size in dict.fromkeys([best, *sizes])]


def splits(workload: Workload, layout: Layout) -> list[tuple[int, ...]]:
    """The blocks in each stage: evenly dealt, and with one of the last stage's given away to make up for the head."""
    stages = CORES if layout.schedule == "1F1B" else 2 * CORES
    even = [(workload.layers + stages - 1 - stage) // stages for stage in range(stages)]
    taker = 1 if layout.schedule == "ZBVZeroBubble" else 0
    shifted = [blocks + (stage == taker) - (stage == stages - 1) for stage, blocks in enumerate(even)]
    head_outweighs_a_block = workload.vocabulary > 4 * workload.ffn
    return [tuple(split) for split in ((shifted, even) if head_outweighs_a_block else (even, shifted))]


def peer_settings(workload: Workload, layout: Layout) -> list[Setting]:
    """The candidates: the best known one, and then its neighbours along each choice."""
    sizes = microbatch_sizes(workload, layout)
    best = Setting(sizes[0], compiled=True)
    others: list[Setting] = []
    if layout.axis == "tp":
        sizes = [workload.global_batch, workload.global_batch // 2]
        best = Setting(sizes[0], compiled=True)
        others = [replace(best, sequence_parallel=True)]
    elif layout.schedule:
        best, *others = (replace(best, split=split) for split in splits(workload, layout))
    others += [replace(best, microbatch=size) for size in sizes] + [replace(best, compiled=False)]
    return list(dict.fromkeys([best, *others]))
