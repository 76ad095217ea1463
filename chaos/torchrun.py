"""An elastic job under torchrun, with a replica on each host, which loses a host for good."""

import random
import re
import signal
import sys
import time
from contextlib import ExitStack, suppress

import psutil

from chaos.faults import LOSE_HOST, Outcome, await_step
from chaos.hosts import Hosts
from chaos.jobs import Job, wait_until
from chaos.runs import Run, ranks_of_a_replica

# With torchrun's defaults, it takes 15 s to give a host up, and then waits 30 s for others to join.
QUICK_RENDEZVOUS = "keep_alive_interval=1,keep_alive_max_attempt=3,last_call_timeout=1"


def start_host(
    hosts: Hosts, host: int, server: int, ranks: int, command: list[object], nodes: str | None = None
) -> Job:
    """Starts torchrun with `ranks` ranks on one of the hosts. The rendezvous is on the host `server`."""
    options = {
        "nnodes": nodes or f"{hosts.count - 1}:{hosts.count}",
        "nproc-per-node": ranks,
        "max-restarts": 3,
        "rdzv-backend": "c10d",
        "rdzv-endpoint": hosts.address(server),
        "rdzv-id": "job",
        "rdzv-conf": f"is_host={int(host == server)},{QUICK_RENDEZVOUS}",
        "local-addr": hosts.address(host),
    }
    torchrun = [sys.executable, "-m", "torch.distributed.run", *(f"--{key}={value}" for key, value in options.items())]
    environment = ["env", "--default-signal", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"]
    return Job([*hosts.on(host), *environment, *torchrun, "--no-python", *command])


def replicas_in(jobs: list[Job]) -> int:
    """Those of the attempt that has begun last."""
    attempts = re.findall(
        r"dp_replicate (\d+).*?(?:checkpoint of step (\d+)|\nstep)", "".join(j.stdout for j in jobs), re.S
    )
    return int(max(attempts, key=lambda attempt: int(attempt[1] or 0))[0]) if attempts else 0


def stop(jobs: list[Job]) -> None:
    """Sends SIGTERM to every torchrun, as a scheduler does."""
    for job in jobs:
        for process in job.family():
            with suppress(psutil.Error):
                if "torch.distributed.run" in process.cmdline()[:3]:
                    process.send_signal(signal.SIGTERM)
    for job in jobs:
        job.wait()


def lose_host(run: Run, hosts: Hosts, draw: random.Random) -> Outcome:
    server, victim = draw.sample(range(hosts.count), 2)
    command = run.command({"parallel.dp_replicate": "auto", "parallel.timeout": 60})
    done = max(run.logged(), run.saved())
    with ExitStack() as stack:
        jobs = [
            stack.enter_context(start_host(hosts, host, server, ranks_of_a_replica(run.recipe), command))
            for host in range(hosts.count)
        ]
        wait_until(lambda: replicas_in(jobs) == hosts.count or not jobs[server].running(), 120, pause=0.05)
        await_step(jobs[server], run, max(done, run.logged()) + 2)

        lost = jobs.pop(victim)
        lost.send_to_all(signal.SIGKILL)
        began = time.monotonic()
        lost.wait()
        logged = run.logged()
        wait_until(lambda: replicas_in(jobs) == len(jobs) or not jobs[0].running(), 120, pause=0.05)
        resumed = max(map(int, re.findall(r"checkpoint of step (\d+)", "".join(job.stdout for job in jobs))), default=0)
        await_step(jobs[0], run, resumed + 1)
        until_next_step = time.monotonic() - began
        if resumed < logged:
            raise AssertionError(f"the job has resumed from step {resumed}, and not from {logged}\n{jobs[0].stderr}")
        stop(jobs)
    if run.saved() != run.logged():
        raise AssertionError(f"SIGTERM has left a checkpoint of step {run.saved()}, and not of {run.logged()}")
    return Outcome(LOSE_HOST, began, 0, has_replicas=True, repeated=1, until_next_step=until_next_step)
