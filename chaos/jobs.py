"""A job of real processes, started by braid's launcher or by hand on several hosts."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from chaos.hosts import Hosts


def has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition: Callable[[], object], seconds: float = 60, pause: float = 0.002) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {seconds} s")
        time.sleep(pause)


class Job:
    """`places` has the host of each rank. Without `hosts`, `command` starts its own ranks.

    `output` is a descriptor that takes both standard output and standard error, which otherwise go to files.
    """

    def __init__(
        self,
        command: Sequence[object],
        hosts: Hosts | None = None,
        places: Sequence[int] = (),
        output: int | None = None,
    ) -> None:
        self._output = output
        self._shm_before = Hosts.shm_entries()
        self._family: set[psutil.Process] = set()
        self._folder = tempfile.TemporaryDirectory()
        self.starters: list[psutil.Popen] = []
        words = [str(word) for word in command]
        if hosts is None:
            self._start(words, {})
            return
        meeting = {"WORLD_SIZE": str(len(places)), "MASTER_ADDR": hosts.address(places[0]), "MASTER_PORT": "29500"}
        for rank, host in enumerate(places):
            self._start(hosts.on(host) + words, meeting | {"RANK": str(rank)})

    def _start(self, command: list[str], variables: dict[str, str]) -> None:
        with Path(self._folder.name, "out").open("a") as out, Path(self._folder.name, "err").open("a") as err:
            streams = {"stdout": self._output or out, "stderr": self._output or err}
            self.starters.append(psutil.Popen(command, env=os.environ | variables, stdin=subprocess.DEVNULL, **streams))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for process in self.family():
            with suppress(psutil.Error):
                process.kill()
        for starter in self.starters:
            starter.wait()
        self._folder.cleanup()

    @property
    def stdout(self) -> str:
        return Path(self._folder.name, "out").read_text(errors="replace")

    @property
    def stderr(self) -> str:
        return Path(self._folder.name, "err").read_text(errors="replace")

    def family(self) -> set[psutil.Process]:
        """Every process that the job has been seen to have."""
        for starter in self.starters:
            with suppress(psutil.Error):
                self._family |= {psutil.Process(starter.pid), *starter.children(recursive=True)}
        return self._family

    def ranks(self) -> list[psutil.Process]:
        """The living processes without children, by their RANK, or else as they were started."""
        found = {}
        for process in self.family():
            with suppress(psutil.Error):
                if not has_ended(process) and not process.children():
                    found[int(process.environ().get("RANK", 0)), process.create_time(), process.pid] = process
        return [found[key] for key in sorted(found)]

    def send_to_all(self, number: int) -> None:
        """Signals every process of the job, as a cluster's scheduler does."""
        for process in self.family():
            with suppress(psutil.Error):
                process.send_signal(number)

    def running(self) -> bool:
        return any(starter.poll() is None for starter in self.starters)

    def wait(self, seconds: float = 60) -> list[int]:
        """Returns the exit statuses. Raises if the job takes longer, or leaves a process or shared memory behind."""
        family = self.family()
        try:
            wait_until(lambda: not self.running() and all(map(has_ended, family)), seconds, pause=0.005)
        except TimeoutError as error:
            raise TimeoutError(f"{error} for {[p for p in family if not has_ended(p)]}\n{self.stderr}") from None
        # OpenMP's notes have their process's number, which tells those of other programs.
        ours = {str(process.pid) for process in family}
        for entry in Hosts.shm_entries() - self._shm_before:
            if not entry.name.startswith("__KMP") or entry.name.split("_")[-2] in ours:
                raise AssertionError(f"the job has left {entry}")
        return [starter.returncode for starter in self.starters]
