"""./run bundle, and ./run gpu-check as it behaves without a GPU."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT

from chaos.hosts import obstacle
from gpu_check.machine import Machine
from gpu_check.results import Results
from gpu_check.runner import Runner
from gpu_check.stages import STAGES

# A test program whose cases pass, but for one that crashes and 25 that fail.
DEVICE_TEST = """#!/bin/sh
case $1 in
  --gtest_list_tests) printf 'Suite.\\n  Crashes\\n'; seq -f '  Fails%g' 25; echo '  Passes' ;;
  *Crashes) kill -SEGV $$ ;;
  *Fails*) echo 'test.cpp:1: Failure'; exit 1 ;;
  *) echo '[  PASSED  ] 1 test.' ;;
esac
"""


def write_script(path, text):
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def checkout(tmp_path):
    """A copy of the checkout, with nothing installed or built."""
    ignored = shutil.ignore_patterns(".*", "build", "build-*", "bundle", "runs", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "copy", ignore=ignored)


@pytest.fixture
def variables():
    """Those of a shell in which python3 has PyTorch."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("BRAID_", "LibTorch_"))}
    return kept | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def gpu_check(checkout, bin_dir, variables, tmp_path):
    """Runs the check in the copy. Its build is a script that offers the built braid, and DEVICE_TEST."""
    programs = tmp_path / "built" / "bin"
    programs.mkdir(parents=True)
    (programs / "braid").symlink_to(bin_dir / "braid")
    for name in ("device_test", "device_gpu_test"):
        write_script(programs / name, DEVICE_TEST)
    (checkout / "run").rename(checkout / "real-run")
    write_script(checkout / "run", f"#!/bin/sh\necho {programs}\n")

    def run(*arguments, status):
        in_a_step = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "WORLD_SIZE": "2"}
        command = [checkout / "real-run", "gpu-check", *arguments]
        process = subprocess.run(command, cwd=tmp_path, env=variables | in_a_step, capture_output=True, text=True)
        assert process.returncode == status, process.stdout + process.stderr
        return process

    return run


@pytest.mark.timeout(600)
def test_a_copy_with_the_bundle_builds_without_a_network(checkout, variables, tmp_path):
    if obstacle():
        pytest.skip(obstacle())
    subprocess.run([checkout / "run", "bundle"], env=variables, check=True)
    assert sum(file.stat().st_size for file in (checkout / "bundle").iterdir()) < 40e6
    shutil.rmtree(checkout / ".deps")
    moved = checkout.rename(tmp_path / "elsewhere")

    # Configuring finds every library. A test without LibTorch shows that they link and load, in little time.
    quick = {"BRAID_CMAKE_ARGS": "-DCMAKE_CXX_FLAGS_RELEASE=-O0", "PATH": f"{tmp_path}/bin:{variables['PATH']}"}
    (tmp_path / "bin").mkdir()
    write_script(tmp_path / "bin" / "micromamba", "#!/bin/sh\nexit 1\n")
    command = ["unshare", "--net", moved / "run", "build", "tokenizer_test"]
    programs = subprocess.check_output(command, env=variables | quick, text=True).strip()
    subprocess.run([f"{programs}/tokenizer_test"], check=True)
    found = (Path(programs).parent / "CMakeCache.txt").read_text()
    assert f"-isystem {sys.prefix}/" in (Path(programs).parent / "compile_commands.json").read_text()
    for library in (
        "hwy_DIR",
        "simdjson_DIR",
        "GTest_DIR",
        "zstd_LIBRARY",
        "yaml-cpp_LIBRARY",
        "ICU_UC_LIBRARY_RELEASE",
    ):
        # The libraries beside a conda LibTorch come first, since the compiler sees their headers.
        place = next(line for line in found.splitlines() if line.startswith(f"{library}:")).partition("=")[2]
        assert place.startswith((f"{moved}/.deps/bundle/", f"{sys.prefix}/")), library
    assert f"simdjson_DIR:PATH={moved}/.deps/bundle/" in found


@pytest.mark.timeout(800)
def test_the_check_goes_on_after_failures_and_leaves_one_screen(gpu_check, tmp_path):
    (tmp_path / "bench.py").write_text("raise SystemExit('a program of the user')")
    process = gpu_check("out", status=1)
    summary = (tmp_path / "out" / "summary.txt").read_text()
    assert process.stdout.endswith(summary)
    assert len(list((tmp_path / "out").iterdir())) == 9
    assert len(summary.splitlines()) <= 24
    assert summary.startswith("NO GPU")
    verdicts = {line.split()[0]: line.split()[1] for line in summary.splitlines()[2:9]}
    assert verdicts == dict.fromkeys(STAGES, "passed") | {
        "tests": "FAILED",
        "sanitizer": "skipped",
        "profile": "skipped",
    }
    assert "FAILED 1/27" in summary
    assert "tests.log: Suite.Crashes on the mock: exit status -11" in summary
    assert "times PyTorch's tokens/s" in summary


def test_a_stage_runs_alone_and_joins_the_results_of_the_same_programs(gpu_check, tmp_path):
    def stages():
        return set(json.loads((tmp_path / "out" / "results.json").read_text())["stages"])

    gpu_check("out", "tests", status=1)
    assert "nccl       not run" in gpu_check("out", "Sanitizer", status=0).stdout
    assert stages() == {"build", "tests", "sanitizer"}
    write_script(tmp_path / "built" / "bin" / "device_test", DEVICE_TEST + "# rebuilt")
    gpu_check("out", "sanitizer", status=0)
    assert stages() == {"build", "sanitizer"}
    assert not (tmp_path / "out" / "tests.log").exists()


def test_a_failed_build_ends_the_check_with_its_cause_and_keeps_earlier_results(gpu_check, checkout, tmp_path):
    gpu_check("out", "sanitizer", status=0)
    write_script(checkout / "run", "#!/bin/sh\necho 'x.cpp:1: error: too old'; echo 'ninja: stopped'; exit 1\n")
    assert "run ./run bundle on a machine with a network" in gpu_check("out", status=1).stdout
    (checkout / "bundle").mkdir()
    output = gpu_check("out", status=1).stdout
    assert "x.cpp:1: error: too old" in output.splitlines()[-1]
    assert "tests      not run" in output
    assert "sanitizer  skipped" in output
    assert (tmp_path / "out" / "sanitizer.log").exists()


def test_bad_arguments_are_refused_and_no_file_of_the_users_is_replaced(gpu_check, tmp_path):
    assert "the choices are build, tests" in gpu_check("out", "test", status=2).stderr
    assert "name the folder" in gpu_check("tests", status=2).stderr
    (tmp_path / "summary.txt").write_text("mine")
    assert "is not from gpu-check" in gpu_check(".", status=2).stderr
    assert (tmp_path / "summary.txt").read_text() == "mine"


def test_a_check_that_hangs_is_ended_with_all_that_it_started(tmp_path):
    runner = Runner(Results(tmp_path, ["tests"], []), "tests", "", seconds=1)
    started = []

    def hang(trial):
        with trial.start("sh", "-c", "sleep 100 & wait") as process:
            started.append(process)
            process.wait()

    runner.run([("first", hang), ("second", hang)], seconds_each=100)
    assert [check.detail for check in runner.stage.checks] == [
        "it ran out of time",
        "the stage had no time left for it",
    ]
    assert started[0].family() == []


class PretendGpu(Machine):
    device = "cpu"


def run_stage(name, machine, folder):
    runner = Runner(Results(folder, [name], []), name, "", seconds=200)
    STAGES[name][0](machine, runner)
    return runner.stage


def test_the_kernels_and_every_rank_run_under_the_sanitizer_whose_findings_count(bin_dir, tmp_path):
    script = """#!/bin/sh
    tool=$1
    while [ "${1#/}" = "$1" ]; do shift; done
    "$@" && echo ERROR SUMMARY: 0 errors
    [ "$RANK" != 3 ] && [ $tool != --tool=racecheck ]
    """
    write_script(tmp_path / "sanitizer", script)
    stage = run_stage("sanitizer", PretendGpu("", ["one"], 2, str(tmp_path / "sanitizer"), bin_dir), tmp_path)
    assert stage.count("passed") == 4
    assert sorted(check.name for check in stage.checks if check.outcome == "failed") == [
        "parallel.pp=2 parallel.dp_shard=2 training.dtype=bfloat16",
        "the kernels under racecheck",
    ]


def test_the_profile_is_that_of_the_last_step_by_kind_of_kernel(bin_dir, tmp_path):
    update = "run<braid::ops::cuda::AdamW>"
    launches = [("start-up", 9), (update, 9), ("nvjet_tst", 3), ("cudnn_sdpa", 2), ("nvjet_tst", 3), (update, 1)]
    launches.insert(2, ("at::native::reduce_kernel", 1))
    rows = [f'"{name}","{time},000,000"' for name, time in launches]
    (tmp_path / "rows").write_text("\n".join(["==PROF== Connected", '"Kernel Name","Metric Value"', *rows]))
    script = f"""#!/bin/sh
    while [ "${{1#--}}" != "$1" ]; do report=${{1#--log-file=}}; shift; done
    "$@" && cp {tmp_path}/rows "$report"
    """
    write_script(tmp_path / "ncu", script)
    stage = run_stage("profile", PretendGpu("", ["one"], 2, None, bin_dir, str(tmp_path / "ncu")), tmp_path)
    assert stage.figures == [
        "5 launches, 10 ms: braid's kernels 10%, attention 20%, products 60%, LibTorch's other kernels 10%"
    ]
    assert " 60.0%     6.000 ms     2 x nvjet_tst" in (tmp_path / "profile.log").read_text()
