"""Where a steady step's time goes, by Linux's `perf`, as shares of both cores' time."""

import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from bench import runs, tables
from bench.workloads import CORES, LAYOUTS, WORKLOADS, Job, braid_settings

CASES = [("135m", "ddp"), ("135m", "fsdp"), ("small-long", "ddp"), ("debug", "ddp")]
SAMPLES_PER_SECOND = 499
# A function belongs to the first part whose pattern its name matches.
PARTS = {
    "the inner loop of the linear layers' products": r"multiply_tiles",
    "packing their factors": r"pack_|multiply_block|convert_rows|cpu::.*::product",
    "attention's products": r"multiply_strip",
    "the rest of attention": r"cpu::.*(Workspace|forward<|backward<|transpose|words_)",
    "SwiGLU, the norms and the loss": r"gated|rms_norm|normaliser|softmax|WideRow",
    "AdamW and the gradient's norm": r"adamw|sum_of_squares",
    "collectives and other copies": r"shm::|memmove|memcpy",
    "all other code": r"",
}
IDLE = "waiting for the other rank"


def shares(workload_name: str, layout_name: str) -> dict[str, float]:
    workload, layout = WORKLOADS[workload_name], LAYOUTS[layout_name]
    job = Job(workload, layout, braid_settings(workload, layout)[0], Job.warm_up + workload.timed_steps)
    with tempfile.TemporaryDirectory() as name:
        data = str(Path(name) / "perf.data")
        perf = ["perf", "record", "--quiet", "--event=cpu-clock", f"--freq={SAMPLES_PER_SECOND}", "--output", data]
        result = runs.run(lambda job, folder: [perf + runs.braid(job, folder)[0]], job)
        script = subprocess.check_output(["perf", "script", "--input", data, "--fields=time,ip,sym"], text=True)
    samples = [(float(time), function) for time, function in re.findall(r"(?m)^ *([\d.]+): +\w+ (.*)", script)]
    # The timed steps end with the last update.
    end = max(time for time, function in samples if "adamw" in function)
    seconds = sum(step["tokens"] / step["tokens_per_second"] for step in result.metrics[job.warm_up :])
    counts = Counter(
        next(part for part, pattern in PARTS.items() if re.search(pattern, function))
        for time, function in samples
        if end - seconds < time <= end
    )
    busy = {part: counts[part] / (seconds * CORES * SAMPLES_PER_SECOND) for part in PARTS}
    return busy | {IDLE: max(1 - sum(busy.values()), 0)}


def main() -> None:
    if not shutil.which("perf"):
        sys.exit("the profile needs Linux's perf on the PATH; on Debian, install linux-perf")
    columns = {f"`{workload}`, {layout}": shares(workload, layout) for workload, layout in CASES}
    rows = [{"Part": part} | {case: f"{each[part]:.1%}" for case, each in columns.items()} for part in [*PARTS, IDLE]]
    print(tables.table(rows))


if __name__ == "__main__":
    main()
