"""The machine that the check runs on, as its PyTorch sees it."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

QUESTION = """
import json, torch
gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
print(json.dumps([torch.__version__, [f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB" for gpu in gpus]]))
"""


@dataclass
class Machine:
    torch: str
    gpus: list[str]
    cores: int
    sanitizer: str | None
    programs: Path = Path()  # the folder that the build has filled
    profiler: str | None = None

    @staticmethod
    def find() -> "Machine":
        answer = subprocess.run([sys.executable, "-c", QUESTION], capture_output=True, text=True)
        if answer.returncode:
            cause = answer.stderr.strip().rpartition("\n")[2]
            raise OSError(f"{sys.executable} cannot use PyTorch ({cause}); activate an environment that has it")
        torch, gpus = json.loads(answer.stdout.splitlines()[-1])
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
        sanitizer, profiler = (
            shutil.which(tool) or shutil.which(tool, path=toolkit) for tool in ("compute-sanitizer", "ncu")
        )
        return Machine(torch, gpus, len(os.sched_getaffinity(0)), sanitizer, profiler=profiler)

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    def describe(self) -> list[str]:
        host = f"PyTorch {self.torch}, {self.cores} cores"
        if self.gpus:
            return [f"{len(self.gpus)} x {self.gpus[0]}; {host}"]
        return [f"NO GPU: all of this ran on the CPU and on the mock, at small sizes. {host}"]
