"""C programs, built as the manual says. tests/c_api/rank.c has the checks of each function."""

import re
import shutil
import subprocess

import pytest
from conftest import ROOT

from chaos.jobs import Job

MANUAL = (ROOT / "docs" / "c-interface.md").read_text()
OPEN_MPI = "mpirun --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo --mca btl self,vader --mca pml ob1"


@pytest.fixture
def build(bin_dir, tmp_path):
    """build(compiler, source) makes a program of a C file, with nothing but libbraid.so."""
    if "BRAID_SANITIZE:STRING=\n" not in (bin_dir.parent / "CMakeCache.txt").read_text():
        pytest.skip("a sanitized library needs the sanitizer's runtime")

    def run(compiler, source):
        library = bin_dir.parent / "lib"
        flags = ["-std=c99", "-Wall", "-Werror", f"-I{ROOT}/include", f"-L{library}", "-lbraid"]
        flags.append(f"-Wl,-rpath,{library},--allow-shlib-undefined")
        subprocess.run([compiler, source, *flags, "-o", tmp_path / "program"], check=True, timeout=120)
        return tmp_path / "program"

    return run


@pytest.mark.parametrize("ranks", [1, 3])
def test_collectives_and_ddp_give_one_processs_results(braid, bin_dir, ranks):
    process = braid("launch", "-n", ranks, "--", bin_dir / "c_api_rank", status=0)
    assert process.stdout.count("has passed") == ranks
    assert process.stderr == ""


def test_a_rank_that_leaves_is_the_others_status_and_message(braid, bin_dir):
    output = braid("launch", "-n", 2, "--", bin_dir / "c_api_rank", "desert").stdout
    assert "braid_barrier: rank 1 has ended while others still need it" in output


def test_the_example_needs_only_a_c_compiler(braid, build):
    program = build("cc", ROOT / "examples" / "c_collectives.c")
    output = braid("launch", "-n", 2, "--", program, status=0).stdout
    assert output == "2 ranks found y = 3.000 x + 2.000\n"
    assert output in MANUAL


def test_the_manuals_mpi_program_joins_through_its_own_broadcast(build, tmp_path):
    source = tmp_path / "mpi.c"
    source.write_text("#include <mpi.h>")
    if not shutil.which("mpicc") or subprocess.run(["mpicc", "-E", source], capture_output=True).returncode:
        pytest.skip("MPI's headers are not installed")
    source.write_text(re.search(r"```c\n([^`]*<mpi.h>[^`]*)```", MANUAL)[1])
    with Job([*OPEN_MPI.split(), "-n", 3, build("mpicc", source)]) as job:
        assert job.wait() == [0], job.stderr
        assert job.stdout == "the ranks add up to 3\n" * 3
