"""Pretend hosts on one machine. Each has its own network, processes, name and /dev/shm; they share the other files."""

import functools
import shutil
import subprocess
import time
from pathlib import Path
from typing import ClassVar, Self

import psutil


@functools.cache
def obstacle() -> str:
    """Why there can be no such hosts here. Empty if there can."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        return f"hosts as network namespaces need {', '.join(missing)}"
    trial = subprocess.run(
        ["unshare", "--net", "--pid", "--fork", "--mount-proc", "ip", "link", "add", "type", "bridge"],
        capture_output=True,
        text=True,
    )
    return f"no privilege to make network namespaces: {trial.stderr.strip()}" if trial.returncode else ""


class Hosts:
    """host0, host1... at 10.77.0.1, 10.77.0.2... on one switch. Nothing is left of them after the `with`.

    That is their eth0. With more `interfaces`, eth1 is at 10.77.1.1, 10.77.1.2... on a switch of its own, and so on.
    """

    _running: ClassVar[set["Hosts"]] = set()

    def __init__(self, count: int, interfaces: int = 1) -> None:
        self._keepers: list[psutil.Popen] = []
        self._pids: list[int] = []
        self.count, self.interfaces = count, interfaces

    def __enter__(self) -> Self:
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        self._running.add(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self._running.discard(self)
        for keeper in self._keepers:
            keeper.kill()
            keeper.wait()

    def _build(self) -> None:
        for host in range(self.count + 1):
            # The last is the switch. It keeps this machine's processes in view, to hand the others their cables.
            spaces = ["--net", "--uts", "--mount"] + ["--pid", "--mount-proc"] * (host < self.count)
            keeper = psutil.Popen(["unshare", *spaces, "--fork", "--kill-child", "cat"], stdin=subprocess.PIPE)
            self._keepers.append(keeper)
            while [child.name() for child in keeper.children()] != ["cat"]:
                time.sleep(0.002)
            self._pids.append(keeper.children()[0].pid)
        for net in range(self.interfaces):
            self._ip(self.count, f"link add switch{net} up type bridge")
            for host in range(self.count):
                self._ip(
                    self.count,
                    f"link add port{net}-{host} type veth peer name eth{net} netns {self._pids[host]}",
                    f"link set port{net}-{host} master switch{net} up",
                )
                self._ip(host, f"address add {self.address(host, net)}/24 dev eth{net}", f"link set eth{net} up")
        for host in range(self.count):
            self._ip(host, "link set lo up")
            subprocess.run([*self.on(host), "hostname", f"host{host}"], check=True)
            subprocess.run([*self.on(host), "mount", "-t", "tmpfs", "shm", "/dev/shm"], check=True)

    def _ip(self, host: int, *commands: str) -> None:
        subprocess.run([*self.on(host), "ip", "-batch", "-"], input="\n".join(commands) + "\n", text=True, check=True)

    @staticmethod
    def address(host: int, net: int = 0) -> str:
        return f"10.77.{net}.{host + 1}"

    def on(self, host: int) -> list[str]:
        """What to put before a command to run it there."""
        return ["nsenter", f"--target={self._pids[host]}", "--net", "--pid", "--mount", "--uts", f"--wd={Path.cwd()}"]

    def set_link(self, host: int, *, up: bool) -> None:
        """Packets vanish at the switch, so the host itself sees no change."""
        self._ip(self.count, f"link set port0-{host} {'master switch0' if up else 'nomaster'}")

    @classmethod
    def shm_entries(cls) -> set[Path]:
        """What is in /dev/shm on this machine and on every running host, since a launcher may reach any of them."""
        roots = ["/", *(f"/proc/{pid}/root" for hosts in cls._running for pid in hosts._pids[: hosts.count])]
        return {entry for root in roots for entry in Path(root, "dev/shm").iterdir()}

    def bytes_sent(self, host: int, interface: str = "eth0") -> int:
        devices = Path(f"/proc/{self._pids[host]}/net/dev").read_text()
        return int(devices.partition(f"{interface}:")[2].split()[8])
