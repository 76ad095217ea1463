"""A workload's table: braid beside PyTorch and beside the limit, in each layout."""

import sys
from dataclasses import dataclass, field, replace

from bench import runs, tables
from bench.limit import Limit
from bench.tables import median, summary
from bench.workloads import Job, Layout, Setting, Workload, braid_settings, peer_settings

SIDES = {"braid": runs.braid, "PyTorch": runs.peer}


@dataclass(frozen=True)
class Method:
    rounds: int
    steps: int
    dtype: str
    device: str
    tune: bool


@dataclass
class Entry:
    """One side in one layout. Its first round tries every setting that it has, and later rounds repeat the fastest."""

    side: str
    jobs: list[Job]
    results: list[runs.Result] = field(default_factory=list)
    failed: bool = False

    def measure(self) -> None:
        tried = []
        for job in self.jobs:
            title = f"{job.workload.name} {job.dtype} {job.layout.name}, {self.side} ({job.setting})"
            print(title, end=": ", file=sys.stderr, flush=True)
            try:
                tried.append((job, runs.run(SIDES[self.side], job)))
                print(f"{tried[-1][1].tokens_per_second:,.0f} tokens/s", file=sys.stderr)
            except runs.RunError as error:
                print(f"failed with {error}", file=sys.stderr)
                self.failed = True
        fastest = sorted(tried, key=lambda trial: trial[1].tokens_per_second)[-1:]
        self.jobs = [job for job, _ in fastest]
        self.results += [result for _, result in fastest]

    @property
    def speeds(self) -> list[float]:
        return [result.tokens_per_second for result in self.results]


@dataclass
class Row:
    layout: Layout
    entries: list[Entry]
    has_steady_memory: bool  # whether the optimiser's state exists in the step whose memory is sampled
    limits: list[float] = field(default_factory=list)  # in tokens/s, one for each round

    def cells(self) -> dict[str, str]:
        cells = {"Layout": self.layout.name}
        if len(self.entries) == len(SIDES):
            ours, peer = self.entries
            cells["Ratio"] = tables.ratio(a / b for a, b in zip(ours.speeds, peer.speeds, strict=False))
        cells["Tokens/s"] = " and ".join(median(entry.speeds, ",.0f") for entry in self.entries)
        if self.limits:
            first, *others = ([a / b for a, b in zip(e.speeds, self.limits, strict=False)] for e in self.entries)
            cells["Of the limit"] = " and ".join([summary(first, ".0%"), *(median(each, ".0%") for each in others)])
        if self.limits and self.has_steady_memory:
            cells["Memory, MB"] = self.memory()
        settings = ("".join(str(job.setting) for job in entry.jobs) or "failed" for entry in self.entries)
        return cells | {"Settings": "; ".join(settings)}

    def memory(self) -> str:
        """With two sides, both are at the peer's microbatch size."""
        peaks = [max((result.peak_memory_mb for result in entry.results), default=0) for entry in self.entries]
        if len(peaks) == 1 or any(entry.failed for entry in self.entries):
            return " and ".join(f"{peak:,.0f}" for peak in peaks)
        (ours,), (peer,) = (entry.jobs for entry in self.entries)
        if ours.setting.microbatch != peer.setting.microbatch:
            job = replace(ours, setting=Setting(peer.setting.microbatch), steps=ours.warm_up)
            peaks[0] = runs.run(runs.braid, job).peak_memory_mb
        return f"{peaks[0]:,.0f} and {peaks[1]:,.0f}: {peaks[0] / peaks[1]:.2f}"


def compare(workload: Workload, layouts: list[Layout], sides: list[str], method: Method) -> tuple[str, bool]:
    """Returns the table, and whether every run succeeded."""
    limit = Limit(workload, method.dtype) if method.device == "cpu" else None
    if limit:
        limit.measure()

    def entry(side: str, layout: Layout) -> Entry:
        settings = (braid_settings if side == "braid" else peer_settings)(workload, layout)
        settings = settings if method.tune else settings[:1]
        # DTensor has no rule for oneDNN's operator.
        may_use_onednn = side != "braid" and layout.axis != "tp" and method.dtype == "float32"
        if may_use_onednn and limit and (method.tune or limit.onednn_beats_mkl()):
            settings.append(replace(settings[0], onednn=True))
        job = Job(workload, layout, settings[0], workload.warm_up + method.steps, warm_up=workload.warm_up)
        return Entry(side, [replace(job, setting=one, dtype=method.dtype, device=method.device) for one in settings])

    rows = [Row(layout, [entry(side, layout) for side in sides], workload.warm_up > 1) for layout in layouts]
    for _ in range(method.rounds):
        for row in rows:
            before = limit.measure() if limit else 0
            row.entries[0].measure()
            if limit:
                row.limits.append((before + limit.measure()) / 2)
            for other in row.entries[1:]:
                other.measure()

    heading = f"{runs.hardware()} {method.dtype}, `--rounds {method.rounds} --steps {method.steps}`.\n{limit or ''}"
    table = tables.table([row.cells() for row in rows])
    return f"{heading.strip()}\n\n{table}", not any(entry.failed for row in rows for entry in row.entries)
