"""Times `braid prepare`, start-up and files included, beside the `tokenizers` package's encoding alone, on one core."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from tokenizers import ByteLevelBPETokenizer

from bench import runs


def main() -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    corpus = runs.own_text()
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([corpus], vocab_size=8192, show_progress=False)
    letters = "".join(filter(str.isalpha, corpus))

    print("| Text | braid, MB/s | tokenizers, MB/s | Speed |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory(prefix="braid-bench-") as name:
        folder = Path(name)
        tokenizer.save(str(folder / "tokenizer.json"))
        for kind, text in (("code and prose", corpus * 8), ("one word", (letters * 8)[: 4 << 20])):
            megabytes = (folder / "text").write_text(text) / 1e6
            start = time.perf_counter()
            command = [runs.BIN / "braid", "prepare", "text", "--tokenizer", ".", "--output", "tokens.npy"]
            subprocess.run(list(map(str, command)), cwd=folder, check=True, stdout=subprocess.DEVNULL)
            ours = time.perf_counter() - start
            expected = tokenizer.encode(text).ids
            theirs = time.perf_counter() - start - ours
            if np.load(folder / "tokens.npy").tolist() != expected:
                raise runs.RunError("the tokens differ")
            speeds = f"{megabytes / ours:.1f} | {megabytes / theirs:.1f} | {theirs / ours:.1f}×"
            print(f"| {megabytes:.0f} MB of {kind} | {speeds} |")


if __name__ == "__main__":
    main()
