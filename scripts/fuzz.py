"""Fuzzes braid's parsers with libFuzzer, under AddressSanitizer and UBSan. See docs/building.md."""

import argparse
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# libFuzzer's limits. The program itself ends an input that hangs, by its CPU time; the limit of wall time here is only
# for one that blocks.
LIMITS = ["-malloc_limit_mb=256", "-rss_limit_mb=4096", "-timeout=1800"]
LONGEST_INPUT = 4096


@dataclass
class Outcome:
    target: str
    cpu_minutes: float
    inputs: int
    log: Path
    finding: str = ""
    failing_input: str = ""


def say(message: str) -> None:
    sys.stderr.write(f"fuzz: {message}\n")  # In one piece, since several threads write.


def build() -> Path:
    environment = os.environ | {"BRAID_PRESET": "asan"}
    result = subprocess.run([ROOT / "run", "build", "fuzz_parsers"], env=environment, stdout=subprocess.PIPE, text=True)
    if result.returncode != 0:
        sys.exit("fuzz: the build failed. The fuzzers need clang, which the conda route brings; or set CXX=clang++")
    return Path(result.stdout.strip()) / "fuzz_parsers"


def last_match(pattern: str, text: str) -> str:
    matches: list[str] = re.findall(pattern, text, re.MULTILINE)
    return matches[-1] if matches else ""


def describe_finding(log: str, status: int) -> str:
    exception = last_match(r"^terminate called after throwing an instance of '(.*)'", log)
    summary = re.search(r"^SUMMARY: (.*)", log, re.MULTILINE)
    return exception or (summary[1].strip() if summary else f"exit status {status}")


def fuzz(program: Path, target: str, minutes: float) -> Outcome:
    """Runs one target until it has used its CPU time, or until its first finding."""
    folder = program.parent.parent / "fuzz" / target
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    command = [str(program), f"--target={target}", f"--seconds={60 * minutes}", *LIMITS, f"-max_len={LONGEST_INPUT}"]
    command += ["-print_final_stats=1", f"-artifact_prefix={folder}/", str(folder / "corpus")]
    say(f"{target}, with its log in {folder / 'log'}")
    # Most targets write files for each input, and some flush them, which is quick only in memory.
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="braid-fuzz-", dir=memory) as scratch, (folder / "log").open("w") as log:
        environment = {"LSAN_OPTIONS": f"suppressions={ROOT / 'tests' / 'leak-suppressions.txt'}:print_suppressions=0"}
        environment |= {"UBSAN_OPTIONS": "print_stacktrace=1", **os.environ, "TMPDIR": scratch, "OMP_NUM_THREADS": "1"}
        process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    text = (folder / "log").read_text(errors="replace")
    inputs = int(last_match(r"^stat::number_of_executed_units: (\d+)", text) or 0)
    outcome = Outcome(target, (usage.ru_utime + usage.ru_stime) / 60, inputs, folder / "log")
    if process.returncode != 0:
        outcome.finding = describe_finding(text, process.returncode)
        outcome.failing_input = last_match(r"Test unit written to (.*)", text)
    say(f"{target}: {outcome.finding or 'no finding'}")
    return outcome


def print_outcomes(program: Path, outcomes: list[Outcome]) -> None:
    print("| Target | CPU minutes | Inputs | Findings |\n|---|---:|---:|---:|")
    for outcome in outcomes:
        print(f"| `{outcome.target}` | {outcome.cpu_minutes:.1f} | {outcome.inputs:,} | {int(bool(outcome.finding))} |")
    for outcome in outcomes:
        if outcome.finding:
            print(f"\n{outcome.target}: {outcome.finding}\n  log: {outcome.log}")
        if outcome.failing_input:
            replay = [str(program), f"--target={outcome.target}", LIMITS[0], outcome.failing_input]
            print(f"  replay: {shlex.join(replay)}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="./run fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help="the targets to run (all)")
    parser.add_argument("--minutes", type=float, default=10, help="the CPU time of each target (10)")
    parser.add_argument("--jobs", type=int, default=2, help="the targets that run at once (2)")
    parser.add_argument("--list", action="store_true", help="print the names of the targets")
    options = parser.parse_intermixed_args()
    if not options.minutes > 0 or options.jobs < 1:
        parser.error("--minutes and --jobs must be above 0")

    program = build()
    known = subprocess.run([program, "--list"], check=True, stdout=subprocess.PIPE, text=True).stdout.split()
    if options.list:
        print(*known, sep="\n")
        return 0
    if unknown := [target for target in options.targets if target not in known]:
        parser.error(f"there is no target '{unknown[0]}'; the targets are {', '.join(known)}")

    targets = dict.fromkeys(options.targets or known)
    with ThreadPoolExecutor(options.jobs) as pool:
        outcomes = list(pool.map(lambda target: fuzz(program, target, options.minutes), targets))
    print_outcomes(program, outcomes)
    return int(any(outcome.finding for outcome in outcomes))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
