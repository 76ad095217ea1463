"""Injects seeded faults into runs in reproducible mode, and resumes them in a new layout after each. Fails if a job
hangs, leaves anything behind, repeats more steps than it may, or ends with other numbers than a run left alone."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from chaos.faults import FAULTS, KILL_IN_RESUME, KILLS, LOSE_HOST, TIMEOUT, Disturbance, Fault, Outcome
from chaos.hosts import Hosts, obstacle
from chaos.runs import RECIPES, Run, write_inputs
from chaos.torchrun import lose_host


@contextmanager
def small_disk(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "chaos", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def draw_faults(kinds: list[Fault], count: int, draw: random.Random) -> list[Fault]:
    """One of each kind, and the rest by their weights."""
    faults = kinds[:count] + draw.choices(kinds, [kind.weight for kind in kinds], k=max(count - len(kinds), 0))
    draw.shuffle(faults)
    return faults


def disturb(run: Run, faults: list[Fault], hosts: Hosts | None, draw: random.Random) -> list[Outcome]:
    outcomes: list[Outcome] = []

    def note_recovery() -> None:
        """A job starts as soon as the last has ended, as under a launcher that restarts it."""
        if outcomes and outcomes[-1].until_next_step is None and is_up_to_date:
            outcomes[-1].until_next_step = time.monotonic() - outcomes[-1].began

    for fault in faults:
        if fault == KILL_IN_RESUME and run.saved() == 0:
            with_checkpoint = run.command({}, steps=max(run.logged(), 1) // 5 * 5 + 5)
            subprocess.run(list(map(str, with_checkpoint)), check=True, stdout=subprocess.DEVNULL)
        # Otherwise the job first repeats steps, which the log has already.
        is_up_to_date = run.saved() >= run.logged()
        print(f"{run.recipe.name} {len(outcomes) + 1:3}/{len(faults)} {fault.name}", end="", flush=True)
        if fault == LOSE_HOST and hosts:
            outcomes.append(lose_host(run, hosts, draw))
        else:
            disturbance = Disturbance(fault, run, hosts, draw)
            print(f", with {' '.join(map(str, disturbance.layout.keys.values()))}", end="", flush=True)
            outcomes.append(disturbance.carry_out(note_recovery))
        print(f": at step {run.logged()}, with a checkpoint of step {run.saved()}")
    return outcomes


def compare_with_calm_run(disturbed: Run) -> int:
    """Finishes the run, and returns its steps."""
    calm = Run(disturbed.recipe, disturbed.folder, "calm")
    steps = max(disturbed.logged(), disturbed.saved()) + 3
    if disturbed.finish(steps) != calm.finish(steps) or disturbed.numbers() != calm.numbers():
        odd = [pair for pair in zip(disturbed.numbers(), calm.numbers(), strict=False) if pair[0] != pair[1]]
        sys.exit(f"the disturbed run has other weights or losses than the calm one: {odd[:1]}")
    if disturbed.leftovers():
        sys.exit(f"the run has left {disturbed.leftovers()} among its checkpoints")
    return steps


def print_table(outcomes: list[Outcome]) -> None:
    print("\n| Fault | Times | With replicas | Most steps repeated then | Longest to the end | To the next step |")
    print("|---|---|---|---|---|---|")
    for fault in FAULTS:
        if not (own := [outcome for outcome in outcomes if outcome.fault == fault]):
            continue
        replicated = [outcome for outcome in own if outcome.has_replicas]
        repeated = max((outcome.repeated for outcome in replicated), default="-")
        ended = f"{max(outcome.until_end for outcome in own):.1f} s" if fault != LOSE_HOST else "-"
        recoveries = [outcome.until_next_step for outcome in replicated if outcome.until_next_step]
        recovered = f"{max(recoveries):.1f} s" if recoveries and fault in (*KILLS, LOSE_HOST) else "-"
        name = fault.name + f", with a timeout of {TIMEOUT} s" * fault.uses_timeout
        print(f"| {name} | {len(own)} | {len(replicated)} | {repeated} | {ended} | {recovered} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=100, help="how many to inject (100)")
    parser.add_argument("--seed", type=int, default=0, help="decides the faults, their victims and the layouts (0)")
    parser.add_argument("--seconds", type=float, default=10, help="the most from a single kill to the next step (10)")
    options = parser.parse_args()

    draw = random.Random(options.seed)
    kinds = [fault for fault in FAULTS if not (fault.needs_root and obstacle())]
    if obstacle():
        print(f"leaving out {', '.join(fault.name for fault in FAULTS if fault.needs_root)}: {obstacle()}")
    faults = draw_faults(kinds, options.faults, draw)
    outcomes: list[Outcome] = []
    steps = 0
    with tempfile.TemporaryDirectory(prefix="braid-chaos-") as name, ExitStack() as stack:
        write_inputs(Path(name), draw)
        runs = [Run(recipe, Path(name), "disturbed") for recipe in RECIPES]
        # The disks come first, since a host sees only the mounts that were there before it.
        for run in [] if obstacle() else runs:
            stack.enter_context(small_disk(run.checkpoints))
        hosts = None if obstacle() else stack.enter_context(Hosts(3))
        for number, run in enumerate(runs):
            outcomes += disturb(run, faults[number :: len(RECIPES)], hosts, draw)
            steps += compare_with_calm_run(run)
    print_table(outcomes)
    print(f"\nAfter {len(faults)} faults, the weights and all {steps} losses equal the calm runs', bit for bit.")
    kills = [one for one in outcomes if one.has_replicas and one.fault.is_single and not one.fault.uses_timeout]
    slowest = max((one.until_next_step or 0 for one in kills), default=0)
    if slowest > options.seconds:
        sys.exit(f"a job with replicas took {slowest:.1f} s from a kill to its next step")


if __name__ == "__main__":
    main()
