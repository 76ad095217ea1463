"""Runs a stage's checks, each in processes of its own, so that no crash or hang ends the others."""

import os
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from gpu_check.machine import ROOT, Machine
from gpu_check.results import Check, Results, Stage


class CheckError(Exception):
    pass


def outside_any_launcher() -> dict[str, str]:
    """The environment, without what would make a check's job one rank of the job that the check itself runs in."""
    names = (
        "RANK",
        "WORLD_SIZE",
        "LOCAL_RANK",
        "LOCAL_WORLD_SIZE",
        "MASTER_",
        "TORCHELASTIC_",
        "SLURM_",
        "OMPI_",
        "PMI_",
    )
    return {name: value for name, value in os.environ.items() if not name.startswith(names)}


class Process:
    """A command with all that it starts. Its output goes to a file."""

    def __init__(self, command: list[str], variables: dict[str, str], output: Path, deadline: float) -> None:
        self._output, self._deadline = output, deadline
        environment = outside_any_launcher() | variables
        with output.open("w") as file:
            self._popen = subprocess.Popen(
                command,
                env=environment,
                cwd=ROOT,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def output(self) -> str:
        return self._output.read_text(errors="replace")

    def family(self) -> list[int]:
        """The ids of the living processes in the command's session."""
        members = []
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                state, _parent, _group, session = stat.read_text().rpartition(")")[2].split()[:4]
                members += [int(stat.parent.name)] * (int(session) == self._popen.pid and state != "Z")
        return members

    def running(self) -> bool:
        if time.monotonic() > self._deadline:
            raise CheckError("it ran out of time")
        return self._popen.poll() is None

    def wait(self, status: int = 0) -> str:
        """Returns the output. Raises a CheckError for any other exit status."""
        while self.running():
            time.sleep(0.02)
        if self._popen.returncode != status:
            raise CheckError(f"exit status {self._popen.returncode}: {telling_line(self.output)}")
        return self.output

    def end(self) -> None:
        for member in self.family():
            with suppress(ProcessLookupError):
                os.kill(member, signal.SIGKILL)
        self._popen.wait()


def telling_line(output: str) -> str:
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    signs = ("braid: ", "run: there is no", "run: python3", "error:", "Error", "exception", "Failure")
    return next((line for line in lines if any(sign in line for sign in signs)), lines[-1] if lines else "no output")


class Trial:
    """What one check works with: a folder of its own, and a deadline for all of its commands."""

    def __init__(self, folder: Path, deadline: float, stopping: threading.Event) -> None:
        self.folder, self._deadline, self._stopping = folder, deadline, stopping
        self.transcript: list[str] = []
        self.processes: list[Process] = []

    @contextmanager
    def start(self, *command: object, **variables: str) -> Iterator[Process]:
        if self._stopping.is_set():
            raise CheckError("the check was interrupted")
        words = [str(word) for word in command]
        process = Process(words, variables, self.folder / f"output-{len(self.processes)}", self._deadline)
        self.processes.append(process)
        try:
            yield process
        finally:
            process.end()
            settings = [f"{name}={value}" for name, value in variables.items()]
            self.transcript.append(f"$ {shlex.join(settings + words)}\n{process.output}")

    def run(self, *command: object, **variables: str) -> str:
        with self.start(*command, **variables) as process:
            return process.wait()


Body = Callable[[Trial], object]


class Runner:
    """Runs the checks of one stage, which ends after `seconds` at the latest."""

    def __init__(self, results: Results, name: str, subject: str, seconds: float) -> None:
        self._results, self._name = results, name
        self._start = time.monotonic()
        self._deadline = self._start + seconds
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._trials: list[Trial] = []
        self.stage = results.stages[name] = Stage(subject)
        results.write()

    def run(self, checks: Sequence[tuple[str, Body]], *, seconds_each: float, at_once: int = 1) -> None:
        with ThreadPoolExecutor(at_once) as pool:
            try:
                for done in [pool.submit(self._run_one, name, body, seconds_each) for name, body in checks]:
                    done.result()
            except BaseException:
                self._stopping.set()
                for process in [process for trial in self._trials for process in trial.processes]:
                    process.end()
                raise

    def skips_without(self, machine: Machine, name: str, tool: str | None) -> bool:
        """Skips the stage unless the machine has a GPU and the tool of that name. Returns whether it has skipped."""
        if machine.gpus and tool:
            return False
        self.stage.subject = f"{name} {'is not installed' if machine.gpus else 'needs a GPU'}"
        self._note(Check(name, "skipped", detail=self.stage.subject), "")
        return True

    def finish(self) -> None:
        self.stage.finished = True
        self._results.write()

    def _run_one(self, name: str, body: Body, seconds: float) -> None:
        start = time.monotonic()
        check = Check(name, "passed")
        with tempfile.TemporaryDirectory(prefix="braid-gpu-check-") as folder:
            trial = Trial(Path(folder), min(start + seconds, self._deadline), self._stopping)
            self._trials.append(trial)
            try:
                if start > self._deadline:
                    raise CheckError("the stage had no time left for it")
                body(trial)
            except (CheckError, OSError) as error:
                check = Check(name, "failed", detail=str(error))
        check.seconds = time.monotonic() - start
        if not self._stopping.is_set():
            self._note(check, "".join(trial.transcript))

    def _note(self, check: Check, transcript: str) -> None:
        line = f"{self._name}: {check.name}: {check.outcome} in {check.seconds:.0f} s" + (
            f": {check.detail}" if check.detail else ""
        )
        with self._lock:
            print(line, flush=True)
            with self._results.log(self._name).open("a") as log:
                log.write(f"==== {line}\n{transcript}\n")
            self.stage.checks.append(check)
            self.stage.seconds = time.monotonic() - self._start
            self._results.write()
