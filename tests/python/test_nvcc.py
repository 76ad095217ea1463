"""The GPU's kernels compile for each architecture, into code that keeps its values in registers."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from conftest import ROOT


def test_every_kernel_compiles_for_each_architecture_without_a_warning_or_a_spill(bin_dir, tmp_path):
    command = (Path(bin_dir).parent / "tests" / "nvcc-command.txt").read_text().splitlines()
    if not os.path.exists(command[0]):
        pytest.skip("there is no nvcc")
    if "sm_100" not in subprocess.check_output([command[0], "--list-gpu-code"], text=True):
        pytest.skip("this nvcc is too old for sm_100")
    strict = ["-Werror", "all-warnings", "-Xcompiler", "-Wall,-Wextra,-Werror", "-Xptxas", "-v"]
    process = subprocess.run(command + strict, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr

    variant = re.search(r"Kernel =\s*std::variant<(.*?)>;", (ROOT / "src/kernels/cuda/kernels.h").read_text(), re.S)
    kernels = re.findall(r"const (\w+)\*", variant[1])
    compiled = re.findall(r"entry function '(\w+)' for 'sm_(\d+)'.*?(\d+) bytes stack frame", process.stderr, re.S)
    for kernel in kernels:
        stacks = {target: stack for name, target, stack in compiled if f"{len(kernel)}{kernel}E" in name}
        assert stacks == {"80": "0", "90": "0", "100": "0"}, kernel
