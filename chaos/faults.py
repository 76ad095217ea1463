"""Starts a job, ends it by one fault, and checks how it has ended."""

import os
import random
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import BinaryIO

from chaos.hosts import Hosts
from chaos.jobs import Job, wait_until
from chaos.runs import BIN, INTERVAL, Layout, Run

TIMEOUT = 5


@dataclass(frozen=True)
class Fault:
    name: str
    weight: int
    """How many of a hundred faults are of this kind."""
    limit: float = 5
    """The seconds within which the job must have ended."""
    is_single: bool = False
    """Whether one rank, or one host, is lost in a step, so that a job with replicas must save its last step."""
    uses_timeout: bool = False
    needs_root: bool = False
    trip: tuple[str, int] | None = None
    """For tests/helpers/tripwire.cpp: the place, and the most passes before the kill."""


KILL = Fault("kill a rank", 32, is_single=True)
KILL_IN_UPDATE = Fault("kill a rank during the update", 20, is_single=True, trip=("update", 60))
KILL_IN_SAVE = Fault("kill a rank during a save", 7, is_single=True, trip=("*/.step-*.partial/*", 0))
KILL_IN_FAILURE_SAVE = Fault("kill a second rank during the failure save", 8, limit=10, trip=("*/.failure-*/*-*/*", 2))
KILL_IN_RESUME = Fault("kill a rank during a resume", 9, trip=("*/step-*/shard-*", 0))
KILL_LAUNCHER = Fault("kill the launcher", 4)
STOP = Fault("stop a rank", 4, TIMEOUT + 5, is_single=True, uses_timeout=True)
FILL_DISK = Fault("fill the disk", 3, limit=20, needs_root=True)
CUT_LINK = Fault("cut a link", 3, TIMEOUT + 5, is_single=True, uses_timeout=True, needs_root=True)
LOSE_HOST = Fault("lose a host under torchrun", 2, is_single=True, needs_root=True)
# A job must get over these: it continues, or saves its last step, and exits with 0.
HANG_UP = Fault("hang up the terminal", 3)
CLOSE_OUTPUT = Fault("close the output", 3)
SUSPEND = Fault("suspend the job", 2, uses_timeout=True)
INTERRUPTIONS = [HANG_UP, CLOSE_OUTPUT, SUSPEND]
KILLS = [KILL, KILL_IN_UPDATE, KILL_IN_SAVE, KILL_IN_FAILURE_SAVE, KILL_IN_RESUME, KILL_LAUNCHER]
FAULTS = [*KILLS, STOP, FILL_DISK, CUT_LINK, LOSE_HOST, *INTERRUPTIONS]


@dataclass
class Outcome:
    fault: Fault
    began: float
    """The time of the fault, by `time.monotonic`."""
    until_end: float
    has_replicas: bool
    repeated: int
    """The steps that the resumed run takes again, the one that the fault has interrupted included."""
    until_next_step: float | None = None


def await_step(job: Job, run: Run, step: int) -> None:
    wait_until(lambda: run.logged() >= step or not job.running(), 120, pause=0.005)
    if not job.running():
        raise AssertionError(f"the job has ended by itself, with the statuses {job.wait()}\n{job.stderr}")


class Disturbance:
    def __init__(self, fault: Fault, run: Run, hosts: Hosts | None, draw: random.Random) -> None:
        self.fault, self.run, self.draw = fault, run, draw
        self.layout = Layout.draw(run.recipe, draw, needs_replicas=fault == KILL_IN_FAILURE_SAVE)
        self.hosts = hosts if fault == CUT_LINK else None
        self.victim = draw.randrange(self.layout.ranks)
        self.trigger = run.folder / "trigger"

    def carry_out(self, on_first_step: Callable[[], None]) -> Outcome:
        fault, run, ranks = self.fault, self.run, self.layout.ranks
        places = [rank * self.hosts.count // ranks for rank in range(ranks)] if self.hosts else []
        done = max(run.logged(), run.saved())
        saved_before, left_before = run.saved(), run.leftovers()
        if fault == KILL_IN_RESUME:
            self.trigger.touch()
        ends = os.pipe()
        with (
            open(ends[0], "rb") as reader,
            open(ends[1], "wb"),
            Job(self._command(), self.hosts, places, ends[1] if fault == CLOSE_OUTPUT else None) as job,
        ):
            if fault != KILL_IN_RESUME:
                await_step(job, run, done + 1)
                on_first_step()
                await_step(job, run, done + self.draw.randint(1, 3))
                time.sleep(self.draw.uniform(0, 0.1))
            began = self._interrupt(job, reader) if fault in INTERRUPTIONS else self._break(job)
        repeated = 0 if fault in INTERRUPTIONS or fault == KILL_IN_RESUME else max(run.logged() - run.saved(), 0) + 1
        outcome = Outcome(self.fault, began, time.monotonic() - began, self.layout.replicas > 1, repeated)
        if fault.is_single and outcome.has_replicas and repeated > 1:
            raise AssertionError(f"the survivors have saved step {run.saved()}, and not {run.logged()}")
        # If all ranks of a job are killed, the next job removes their folder when it saves, or prepares to.
        has_tidied = outcome.has_replicas or run.saved() > saved_before
        left = [name for name in run.leftovers() if "failure" in name and (has_tidied or name not in left_before)]
        if left and fault not in (KILL_LAUNCHER, KILL_IN_RESUME):
            raise AssertionError(f"the job has left {left}")
        return outcome

    def _command(self) -> list[object]:
        variables: dict[str, object] = {}
        if trip := self.fault.trip:
            variables = {"LD_PRELOAD": BIN / "libtripwire.so", "TRIP_FILE": self.trigger, "TRIP_AT": trip[0]}
            variables["TRIP_AFTER"] = self.draw.randint(0, trip[1])
            variables["TRIP_RANK"] = self.victim if self.fault in (KILL_IN_UPDATE, KILL_IN_RESUME) else ""
        keys = self.layout.keys | {"parallel.timeout": TIMEOUT if self.fault.uses_timeout else 60}
        # The job must not inherit an ignored signal, as SIGHUP is under nohup.
        settings = (f"{name}={value}" for name, value in variables.items())
        return ["env", "--default-signal", *settings, *self.run.command(keys)]

    def _inject(self, job: Job, undo: ExitStack) -> str:
        """Returns what the job's message must say."""
        fault = self.fault
        if fault == KILL_LAUNCHER:
            job.starters[0].kill()
            return ""
        if fault == FILL_DISK:
            ballast = self.run.checkpoints / "ballast"
            undo.callback(ballast.unlink, missing_ok=True)
            # Again and again, since removing an old checkpoint makes room.
            while job.running():
                with suppress(OSError), ballast.open("ab") as file:
                    file.write(bytes(16 << 20))
                time.sleep(0.01)
            return "No space left"
        if self.hosts:
            self.hosts.set_link(self.victim % self.hosts.count, up=False)
            undo.callback(self.hosts.set_link, self.victim % self.hosts.count, up=True)
            return "cut off"
        if fault.trip and fault != KILL_IN_RESUME:
            self.trigger.touch()
        if fault in (KILL, KILL_IN_FAILURE_SAVE, STOP):
            job.ranks()[self.victim].send_signal(signal.SIGSTOP if fault == STOP else signal.SIGKILL)
        elif fault.trip:
            wait_until(lambda: not self.trigger.exists() or not job.running(), 120)
        return "signal 9" if fault == KILL_IN_SAVE else f"rank {self.victim} "

    def _break(self, job: Job) -> float:
        """Ends the job by a failure that it must name. Returns the time of the fault."""
        with ExitStack() as undo:
            job.family()
            began = time.monotonic()
            words = self._inject(job, undo)
            if self.fault.trip and self.fault != KILL_IN_FAILURE_SAVE:
                began = time.monotonic()
            statuses = job.wait(self.fault.limit)
        if self.trigger.exists():
            # A job that is killed right after a save has nothing left to save.
            if self.fault != KILL_IN_FAILURE_SAVE or "have saved" in job.stdout or self.run.saved() % INTERVAL != 0:
                raise AssertionError(f"no rank has passed the tripwire\n{job.stdout}{job.stderr}")
            self.trigger.unlink()
            self.fault = KILL
        lines = job.stderr.splitlines()
        one_each = len(lines) <= (self.hosts.count if self.hosts else 1) and all(words in line for line in lines)
        if 0 in statuses or not one_each or bool(lines) != bool(words):
            raise AssertionError(f"expected one message with '{words}', but got statuses {statuses} and\n{job.stderr}")
        return began

    def _interrupt(self, job: Job, reader: BinaryIO) -> float:
        """Ends the job in a way that must lose nothing. Returns the time of the signal."""
        launcher = job.starters[0]
        if self.fault == CLOSE_OUTPUT:
            reader.close()
        if self.fault == SUSPEND:
            if self.draw.choice(["Ctrl-Z", "a scheduler"]) == "Ctrl-Z":
                launcher.send_signal(signal.SIGTSTP)
            else:
                job.send_to_all(signal.SIGSTOP)
            time.sleep(TIMEOUT + 2)
            job.send_to_all(signal.SIGCONT)
        await_step(job, self.run, self.run.logged() + 2)
        began = time.monotonic()
        # A terminal that closes sends one SIGHUP, and its shell another.
        for number in [signal.SIGHUP] * 2 if self.fault == HANG_UP else [signal.SIGINT]:
            launcher.send_signal(number)
            time.sleep(0.01)
        statuses = job.wait()
        if statuses != [0] or self.run.saved() != self.run.logged():
            raise AssertionError(
                f"expected a checkpoint of the last step, but got statuses {statuses} and\n{job.stderr}"
            )
        return began
