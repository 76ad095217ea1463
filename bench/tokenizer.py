"""Times `braid prepare`, start-up and files included, beside the `tokenizers` package's encoding alone, on one core."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from tokenizers import ByteLevelBPETokenizer

from bench import runs, tables


def seconds_of_both(folder: Path, tokenizer: ByteLevelBPETokenizer, text: str) -> tuple[float, float]:
    """The folder holds the text and the tokenizer."""
    (folder / "tokens.npy").unlink(missing_ok=True)
    start = time.perf_counter()
    command = [runs.BIN / "braid", "prepare", "text", "--tokenizer", ".", "--output", "tokens.npy"]
    subprocess.run(list(map(str, command)), cwd=folder, check=True, stdout=subprocess.DEVNULL)
    ours = time.perf_counter() - start
    expected = tokenizer.encode(text).ids
    theirs = time.perf_counter() - start - ours
    if np.load(folder / "tokens.npy").tolist() != expected:
        raise runs.RunError("the tokens differ")
    return ours, theirs


def main() -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    corpus = runs.own_text()
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([corpus], vocab_size=8192, show_progress=False)
    letters = "".join(filter(str.isalpha, corpus))

    rows = []
    with tempfile.TemporaryDirectory(prefix="braid-bench-") as name:
        folder = Path(name)
        tokenizer.save(str(folder / "tokenizer.json"))
        for kind, text in (("code and prose", corpus * 8), ("one word", (letters * 8)[: 4 << 20])):
            megabytes = (folder / "text").write_text(text) / 1e6
            rounds = [seconds_of_both(folder, tokenizer, text) for _ in range(runs.ROUNDS)]
            rows.append(
                {
                    "Text": f"{megabytes:.0f} MB of {kind}",
                    "braid, MB/s": tables.median((megabytes / ours for ours, _ in rounds), ".1f"),
                    "tokenizers, MB/s": tables.median((megabytes / theirs for _, theirs in rounds), ".1f"),
                    "Ratio": tables.ratio(theirs / ours for ours, theirs in rounds),
                }
            )
    print(tables.table(rows))


if __name__ == "__main__":
    main()
