"""The installed package and program, used away from the checkout as the manual says."""

import re
import shutil
import subprocess

import pytest
from conftest import ROOT, read_metrics


def run(*command, cwd=None):
    process = subprocess.run([str(word) for word in command], cwd=cwd, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def cache(bin_dir):
    return dict(re.findall(r"^(\w+):\w+=(.*)$", (bin_dir.parent / "CMakeCache.txt").read_text(), re.MULTILINE))


@pytest.fixture(scope="module")
def prefix(bin_dir, cache, tmp_path_factory):
    """Where CPack's archive is unpacked."""
    folder = tmp_path_factory.mktemp("installed")
    run(cache["CMAKE_CPACK_COMMAND"], "--config", bin_dir.parent / "CPackConfig.cmake", "-B", folder)
    (archive,) = folder.glob("braid-*.tar.gz")
    shutil.unpack_archive(archive, folder, filter="data")
    return folder / archive.name.removesuffix(".tar.gz")


def test_the_installed_program_trains(prefix, small_job, tmp_path):
    version = run(prefix / "bin" / "braid", "--version")
    assert re.fullmatch(r"braid [\d.]+\nLibTorch 2\.\d+\.\d+\nbackends: shm, gloo(, nccl)?\nSIMD: \w+\n", version)
    job = [prefix / "share" / "braid" / "configs" / "bytes.toml", "--data.path=text", "--job.output=run"]
    run(prefix / "bin" / "braid", "train", *job, "--training.steps=2", "--validation.samples=4", cwd=tmp_path)
    assert len(read_metrics(tmp_path / "run")) == 2


def test_the_installed_program_finds_its_reader_of_tables(prefix, bin_dir, tmp_path):
    if not (bin_dir.parent / "lib" / "braid").is_dir():
        pytest.skip("braid was built without Apache Arrow")
    (tmp_path / "a.csv").write_text("id,text\n1,abc\n")
    assert "4 tokens" in run(prefix / "bin" / "braid", "prepare", "a.csv", "-o", "a.npy", cwd=tmp_path)
    assert "arrow" not in "".join(file.read_text().lower() for file in prefix.glob("lib*/cmake/braid/*"))


def test_the_program_loads_no_library_from_the_current_folder(prefix, bin_dir, tmp_path):
    (tmp_path / "libm.so.6").write_text("This is no library, so a program that loads it cannot start.")
    for folder in (bin_dir, prefix / "bin"):
        assert run(folder / "braid", "--version", cwd=tmp_path).startswith("braid ")


def test_the_installed_headers_are_the_public_ones_and_include_no_others(prefix):
    def headers(folder):
        return {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}

    assert {file for file in headers(prefix) if file.endswith(".h") and not file.startswith("include/")} == set()
    installed = headers(prefix / "include")
    assert installed == headers(ROOT / "include")
    for header in installed:
        included = re.findall(
            r'^#include (?:<(?=braid/)|")([^">]+)', (prefix / "include" / header).read_text(), re.MULTILINE
        )
        assert set(included) <= installed, header


def test_an_outside_project_builds_against_the_package(prefix, cache, tmp_path):
    project = re.search(r"```cmake\n(cmake_minimum_required[^`]*)```", (ROOT / "docs" / "building.md").read_text())[1]
    (tmp_path / "CMakeLists.txt").write_text(project)
    shutil.copy(ROOT / "examples" / "three_axes.cpp", tmp_path / "main.cpp")
    options = [f"-D{name}={cache[name]}" for name in ("CMAKE_CXX_COMPILER", "CMAKE_MAKE_PROGRAM")]
    options += [f"-DCMAKE_CXX_FLAGS=-fsanitize={cache['BRAID_SANITIZE']}"] * bool(cache["BRAID_SANITIZE"])
    generator = ["-G", cache["CMAKE_GENERATOR"]]
    run(cache["CMAKE_COMMAND"], "-B", "build", *generator, f"-DCMAKE_PREFIX_PATH={prefix}", *options, cwd=tmp_path)
    run(cache["CMAKE_COMMAND"], "--build", "build", cwd=tmp_path)
    assert "agree" in run(prefix / "bin" / "braid", "launch", "-n", 8, "--", tmp_path / "build" / "my_trainer")
