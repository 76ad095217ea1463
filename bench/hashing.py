"""What hashing a corpus adds to tokenising it, and what a resumed job reads, from three starts of one job."""

import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from tokenizers import ByteLevelBPETokenizer

from bench import runs, tables

JOB = """
job.output = "run"
model = {dim = 8, layers = 1, heads = 1, vocabulary = 8192}
data.path = "text"
training = {seq_len = 8, global_batch = 1}
"""
ROUNDS = 7


def bytes_read() -> int:
    """By this process and those that it has waited for."""
    return int(Path("/proc/self/io").read_text().split()[1])


def start(folder: Path, *options: str) -> tuple[float, int]:
    """Runs the job, and returns the seconds that it took and the bytes that it read."""
    before = time.perf_counter(), bytes_read()
    command = [str(runs.BIN / "braid"), "train", "job.toml", *options]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return time.perf_counter() - before[0], bytes_read() - before[1]


def measure(folder: Path, options: list[str]) -> tuple[float, float, int]:
    """The seconds of tokenising and of hashing, and the bytes that a resumed job reads."""
    options = [*options, f"--job.output={tempfile.mkdtemp(dir=folder)}"]
    first, _ = start(folder, *options, "--training.steps=1")
    resumed, read = start(folder, *options, "--training.steps=2")
    # Now the text and its tokens may have changed, so both are hashed again, and nothing is tokenised.
    for file in [folder / "text", *folder.glob("*/tokens/*")]:
        os.utime(file)
    rehashed, _ = start(folder, *options, "--training.steps=3")
    return first - rehashed, rehashed - resumed, read


def main() -> None:
    corpus = runs.own_text()
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([corpus], vocab_size=8192, show_progress=False)
    rows = []
    for name, megabytes, options in (("BPE", 100, ["--data.tokenizer=bpe.json"]), ("bytes", 500, [])):
        with tempfile.TemporaryDirectory(prefix="braid-bench-") as temporary:
            folder = Path(temporary)
            tokenizer.save(str(folder / "bpe.json"))
            (folder / "job.toml").write_text(JOB)
            size = (folder / "text").write_text(corpus * (megabytes * 10**6 // len(corpus)))
            rounds = [measure(folder, options) for _ in range(ROUNDS)]
        rows.append(
            {
                "Tokenizer": name,
                "Text, MB": f"{size / 1e6:.0f}",
                "Tokenising, s": tables.summary((tokenising for tokenising, _, _ in rounds), ".2f"),
                "Hashing, s": tables.summary((hashing for _, hashing, _ in rounds), ".2f"),
                "Hashing adds": tables.summary((hashing / tokenising for tokenising, hashing, _ in rounds), ".1%"),
                "A resume reads, MB": f"{statistics.median(read for _, _, read in rounds) / 1e6:.1f}",
            }
        )
    print(tables.table(rows))


if __name__ == "__main__":
    main()
