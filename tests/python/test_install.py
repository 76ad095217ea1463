"""CPack's archive, with only a LibTorch and the system's compilers. ./run test-install covers the other routes."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version as installed_version
from pathlib import Path

import pytest
from conftest import ROOT, read_metrics

PROJECTS = re.findall(r"```cmake\n([^`]*)```", (ROOT / "docs" / "installing.md").read_text())


def attempt(*command, **options):
    return subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=280, **options)


def run(*command, **options):
    process = attempt(*command, **options)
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
    run("tar", "-xf", archive, cwd=folder)
    yield folder / archive.name.removesuffix(".tar.gz")
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def built_with(prefix):
    """The folder and the version of the LibTorch that the archive was built for."""
    text = next(prefix.glob("lib*/cmake/braid/braidConfig.cmake")).read_text()
    return Path(re.findall(r'FALLBACK_ROOTS "(/.*)"', text)[0]), re.findall(r"built for LibTorch ([\d.]+),", text)[0]


def link(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy(source, target, follow_symlinks=False)


@pytest.fixture(scope="module")
def libtorch(built_with, tmp_path_factory):
    """A LibTorch by itself: conda's package with those that it needs, or PyPI's with CUDA's libraries."""
    source, folder = built_with[0], tmp_path_factory.mktemp("libtorch")
    records = [json.loads(file.read_text()) for file in source.glob("conda-meta/*.json")]
    packages, wanted = {record["name"]: record for record in records}, ["libtorch"]
    while wanted:
        if package := packages.pop(wanted.pop(), None):
            wanted += [spec.split()[0] for spec in package["depends"]]
            for name in package["files"]:
                link(source / name, folder / "torch" / name)
    if not records:
        for file in [*source.glob("include/**/*"), *source.glob("lib/*"), *source.glob("share/**/*")]:
            if not file.is_dir():
                link(file, folder / "torch" / file.relative_to(source))
        for file in source.parent.glob("nvidia/*/lib/*.so*"):
            link(file, folder / file.relative_to(source.parent))
    yield folder / "torch"
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def alone(built_with, cache):
    """The start of a command that sees an empty folder in place of the checkout, its .deps/ and the build's LibTorch.
    Where a process may not make a namespace, only `test_the_program_loads_nothing_else` shows that none is used."""
    command = ["env", "-i", "PATH=/usr/bin:/bin", "OMP_WAIT_POLICY=passive"]
    hidden = [built_with[0], ROOT]
    script = 'while [ "$1" != -- ]; do mount -t tmpfs none "$1" || exit; shift; done; shift; exec "$@"'
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *hidden, "--"]
    if shutil.which("unshare") and attempt(*unshare, "test", "!", "-e", ROOT / "run").returncode == 0:
        return unshare + command
    return command


@pytest.fixture(scope="module")
def braid(alone, prefix, libtorch):
    return [*alone, f"LibTorch_ROOT={libtorch}", prefix / "bin" / "braid"]


@pytest.fixture(scope="module")
def other_libtorch(tmp_path_factory):
    """The libraries of a LibTorch 2.3.10 that has none of the other symbols."""
    folder = tmp_path_factory.mktemp("other") / "lib"
    folder.mkdir()
    code = "unsigned long aoti_torch_abi_version(void) { return 0x02030AUL << 40; }"
    for name in ("torch", "torch_cpu", "c10", "torch_cuda", "c10_cuda"):
        run("cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / f"lib{name}.so", input=code)
    (folder.parent / "include/torch/headeronly").mkdir(parents=True)
    (folder.parent / "include/torch/headeronly/version.h").write_text('#define TORCH_VERSION "2.3.10"\n')
    return folder.parent


@pytest.fixture(scope="module")
def build_project(alone, prefix, libtorch, cache, tmp_path_factory):
    """Builds a project of the manual's with the system's compiler and CMake."""
    if cache["BRAID_SANITIZE"]:
        pytest.skip("a sanitized library needs the compiler that built it")
    if not all(shutil.which(name, path="/usr/bin:/bin") for name in ("c++", "cmake", "make")):
        pytest.skip("the system has no compiler, CMake or Make")

    def build(lines, example, *options):
        folder = tmp_path_factory.mktemp("project")
        (folder / "CMakeLists.txt").write_text(lines)
        shutil.copy(ROOT / "examples" / example, folder / f"main{Path(example).suffix}")
        run(*alone, "cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix};{libtorch}", *options, cwd=folder)
        run(*alone, "cmake", "--build", "build", cwd=folder)
        return folder / "build" / "my_trainer"

    return build


@pytest.fixture(scope="module")
def cpp_program(build_project):
    return build_project(PROJECTS[0], "three_axes.cpp")


def test_the_program_trains(braid, prefix, tmp_path):
    version = run(*braid, "--version", cwd=tmp_path)
    assert re.fullmatch(r"braid [\d.]+\nLibTorch 2\.\d+\.\d+\nbackends: shm, gloo(, nccl)?\nSIMD: \w+\n", version)
    assert run(*braid, "--cmake-prefix", cwd=tmp_path) == f"{prefix}\n"
    shutil.copytree(prefix / "share" / "braid", tmp_path, dirs_exist_ok=True)
    run(*braid, "train", "configs/quickstart.toml", "--training.steps=2", cwd=tmp_path)
    assert len(read_metrics(tmp_path / "runs" / "quickstart")) == 2


def test_the_program_loads_nothing_else(braid, prefix, libtorch, bin_dir, tmp_path):
    name = "a.csv" if (bin_dir.parent / "lib/braid/libbraid_tables.so").exists() else "a.jsonl"
    (tmp_path / name).write_text("id,text\n1,abc\n" if name == "a.csv" else '{"text": "abc"}\n')
    process = attempt(*braid[:-1], "LD_DEBUG=files", braid[-1], "prepare", name, "-o", "a.npy", cwd=tmp_path)
    assert "4 tokens" in process.stdout
    loaded = {Path(path).resolve() for path in re.findall(r"calling init: (.*)", process.stderr)}
    others = {path.name for path in loaded if not path.is_relative_to(prefix) and libtorch.parent not in path.parents}
    assert prefix / "lib/braid/libbraid_program.so" in loaded
    system = r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|util|gcc_s|stdc\+\+|z|cuda|[at]san|ubsan))\.so.*"
    assert [name for name in others if not re.fullmatch(system, name)] == []


def test_the_shared_libraries_suit_any_build_of_libtorch_and_the_runtime_of_gcc_12(prefix, cache):
    for library in [*prefix.glob("lib*/libbraid.so"), prefix / "lib/braid/libbraid_program.so"]:
        symbols = run(cache["BRAID_OBJDUMP"], "-T", library)
        # Inline loops of LibTorch's would run on the compiler's OpenMP, which may be another than LibTorch's.
        assert not re.findall(r"\b(?:__kmpc_|GOMP_|omp_)\w+", symbols)
        if "conda-build" in cache["CMAKE_CXX_COMPILER"]:
            assert not re.findall(r"(?:GLIBCXX_3\.4\.3[1-9]|CXXABI_1\.3\.1[4-9]).*", symbols)
        assert not re.findall(r"R(?:UN)?PATH.*[\s:]/.*", run(cache["BRAID_OBJDUMP"], "-p", library))


def test_the_program_finds_libtorch_by_the_loaders_path(alone, prefix, libtorch, tmp_path):
    assert "LibTorch" in run(
        *alone, f"LD_LIBRARY_PATH=:{libtorch}/lib", prefix / "bin/braid", "--version", cwd=tmp_path
    )


def test_the_program_names_both_versions_of_libtorch(prefix, built_with, other_libtorch):
    process = attempt(prefix / "bin/braid", "--version", env={"LibTorch_ROOT": str(other_libtorch)})
    assert process.returncode == 2
    (line,) = process.stderr.splitlines()
    assert f"built for LibTorch {built_with[1]}, but the one in {other_libtorch}/lib is 2.3.10." in line
    assert f"pip install torch=={built_with[1]}" in line


def test_a_wrong_libtorch_root_is_not_passed_over(prefix, tmp_path):
    process = attempt(prefix / "bin/braid", "--version", env={"LibTorch_ROOT": str(tmp_path)})
    assert process.returncode == 2
    assert f"LibTorch_ROOT is '{tmp_path}', which has no lib/libtorch_cpu.so" in process.stderr


def test_a_program_that_is_not_installed_has_no_prefix(bin_dir):
    process = attempt(bin_dir / "braid", "--cmake-prefix")
    assert (process.returncode, process.stdout) == (2, "")
    assert "cmake --install" in process.stderr


def test_the_program_loads_no_library_from_the_current_folder(prefix, bin_dir, tmp_path):
    (tmp_path / "libm.so.6").write_text("This is no library, so a program that loads it cannot start.")
    for folder in (bin_dir, prefix / "bin"):
        assert run(folder / "braid", "--version", cwd=tmp_path).startswith("braid ")


def test_the_installed_headers_are_the_public_ones_and_include_no_others(prefix):
    def headers(folder):
        return {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}

    assert {
        file for file in headers(prefix) if file.endswith(".h") and not file.startswith(("include/", "share/"))
    } == set()
    installed = headers(prefix / "include")
    assert installed == headers(ROOT / "include")
    for header in installed:
        included = re.findall(
            r'^#include (?:<(?=braid/)|")([^">]+)', (prefix / "include" / header).read_text(), re.MULTILINE
        )
        assert set(included) <= installed, header


def test_a_project_in_cpp_trains_with_the_package(braid, cpp_program, tmp_path):
    assert "agree" in run(*braid, "launch", "-n", 8, "--", cpp_program, cwd=tmp_path)


def test_a_project_in_c_runs_with_the_package(braid, build_project, tmp_path):
    program = build_project(PROJECTS[2], "c_collectives.c")
    assert "2 ranks found y = 3.000 x + 2.000" in run(*braid, "launch", "-n", 2, "--", program, cwd=tmp_path)


def test_a_users_program_names_both_versions_of_libtorch(cpp_program, built_with, other_libtorch):
    process = attempt(cpp_program, env={"LD_LIBRARY_PATH": f"{other_libtorch}/lib"})
    assert process.returncode == 2
    (line,) = process.stderr.splitlines()
    assert f"built for LibTorch {built_with[1]}, but the LibTorch that this program has loaded is 2.3.10." in line


def test_the_package_refuses_another_libtorch(build_project, built_with, other_libtorch):
    with pytest.raises(AssertionError) as refusal:
        build_project(PROJECTS[0], "three_axes.cpp", f"-DLibTorch_ROOT={other_libtorch}")
    message = " ".join(str(refusal.value).split())
    assert f"built for LibTorch {built_with[1]}, but {other_libtorch} is LibTorch 2.3.10" in message


def call_backend(python, hook, folder, **variables):
    script = f"import sys; sys.path.insert(0, sys.argv[1]); import build_backend; print(build_backend.{hook}('.'))"
    return attempt(python, "-B", "-c", script, ROOT / "install", cwd=folder, env={"PATH": "/usr/bin", **variables})


def test_pip_is_told_to_keep_the_torch_of_the_environment(tmp_path):
    info = call_backend(sys.executable, "prepare_metadata_for_build_wheel", tmp_path).stdout.strip()
    assert (
        f"Requires-Dist: torch=={installed_version('torch').partition('+')[0]}\n"
        in (tmp_path / info / "METADATA").read_text()
    )


def test_pip_without_torch_is_told_the_command(tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    process = call_backend(tmp_path / "venv/bin/python", "build_wheel", tmp_path)
    assert process.returncode == 1
    assert "pip install torch && pip install --no-build-isolation" in process.stderr
