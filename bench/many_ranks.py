"""Starts, saves, resumes and recovers a small job on 16 and on 64 real ranks, which share the two cores."""

import random
import signal
import tempfile
import time
from pathlib import Path

from bench import runs, tables
from chaos.jobs import Job, wait_until

JOB = """
job.output = "run"
model = {dim = 64, layers = 2, heads = 4}
data.path = "text"
training = {seq_len = 16, global_batch = 32, steps = 1000000}
parallel = {pp = 2, dp_replicate = 2, tp = 2, threads = 1}
"""


def measure(ranks: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory(prefix="braid-bench-") as name:
        folder = Path(name)
        (folder / "job.toml").write_text(JOB)
        (folder / "text").write_text("".join(random.Random(0).choices("abcdefgh ", k=20_000)))
        metrics = folder / "run" / "metrics.jsonl"
        command = [runs.BIN / "braid", "train", folder / "job.toml", f"--parallel.dp_shard={ranks // 8}"]

        def steps() -> int:
            return metrics.read_text().count("\n") if metrics.exists() else 0

        def until_next_step(job: Job, start: float) -> float:
            before = max([steps(), *(int(path.name[5:]) for path in folder.glob("run/checkpoints/step-*"))])
            wait_until(lambda: steps() > before or not job.running(), 600, pause=0.02)
            if not job.running():
                raise runs.RunError(job.stderr)
            return time.monotonic() - start

        with Job(command) as job:
            starting = until_next_step(job, time.monotonic())
            until_next_step(job, 0)
            start = time.monotonic()
            job.starters[0].send_signal(signal.SIGTERM)
            job.wait(600)
            saving = time.monotonic() - start
        with Job(command) as job:
            resuming = until_next_step(job, time.monotonic())
            victim = job.ranks()[0]
            start = time.monotonic()
            victim.kill()
            job.wait(600)
            ending = time.monotonic() - start
            if "have saved" not in job.stdout:
                raise runs.RunError(f"the survivors have not saved: {job.stdout}")
        return {
            "From the start to the first step": starting,
            "From SIGTERM to the end, with a step and a save": saving,
            "From resuming to the first step": resuming,
            "From the death of rank 0 to the end, with the survivors' save": ending,
        }


def main() -> None:
    rounds = [(measure(16), measure(64)) for _ in range(runs.ROUNDS)]
    rows = [
        {
            "": name,
            "16 ranks, s": tables.summary((few[name] for few, _ in rounds), ".2f"),
            "64 ranks, s": tables.summary((many[name] for _, many in rounds), ".2f"),
            "Growth over 4 times the ranks": tables.median((many[name] / few[name] for few, many in rounds), ".1f")
            + "×",
        }
        for name in rounds[0][0]
    ]
    print(tables.table(rows))


if __name__ == "__main__":
    main()
