"""Installs braid by each route into an empty environment, deletes the checkout that it came from, and trains with it.

Each route works on its own copy of the checkout. The routes share only downloads of torch and a compiler cache.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OLDEST_TORCH = "2.11.0"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class RouteError(Exception):
    pass


class Trial:
    """One route's folder, variables and log. Every route has the same paths, so that ccache can serve the next one."""

    def __init__(self, folder: Path, name: str) -> None:
        self.kept = folder
        self.folder = folder / "braid-install-trial"
        self.checkout = self.folder / "checkout"
        self.log = folder / f"{name}.log"
        self.log.write_text("")
        shutil.rmtree(self.folder, ignore_errors=True)
        (self.folder / "tmp").mkdir(parents=True)
        hints = re.compile(r"BRAID_.*|LibTorch_ROOT|CMAKE_PREFIX_PATH|LD_LIBRARY_PATH|PYTHONPATH|CONDA_PREFIX")
        self.variables = {name: value for name, value in os.environ.items() if not hints.fullmatch(name)} | {
            "TMPDIR": str(self.folder / "tmp"),
            "XDG_CACHE_HOME": str(self.folder / "tmp"),
            "HF_HUB_CACHE": str(self.folder / "hub"),
            "CMAKE_CXX_COMPILER_LAUNCHER": shutil.which("ccache") or str(folder / "ccache/bin/ccache"),
            "CCACHE_DIR": os.environ.get("CCACHE_DIR", str(folder / "objects")),
            "CCACHE_BASEDIR": str(self.folder),
            "CCACHE_DEPEND": "1",
            "CCACHE_NOHASHDIR": "1",
            "CCACHE_SLOPPINESS": "pch_defines,time_macros,include_file_mtime,include_file_ctime",
        }
        if not shutil.which("ccache"):
            self.run(ROOT / "scripts/fetch.sh", "ccache", folder / "ccache")

    def run(self, *command: object, status: int = 0, cwd: Path | None = None, **variables: str) -> str:
        words = [str(word) for word in command]
        with self.log.open("a") as log:
            print("$", *words, file=log, flush=True)
            start, began = log.tell(), time.monotonic()
            environment = self.variables | variables
            process = subprocess.run(
                words, cwd=cwd or self.folder, env=environment, stdout=log, stderr=log, timeout=4 * 3600
            )
            output = self.log.read_bytes()[start:].decode(errors="replace")
            print(f"(status {process.returncode}, {time.monotonic() - began:.0f} s)", file=log)
        if process.returncode != status:
            raise RouteError(f"`{' '.join(words)}` ended with status {process.returncode}:\n{output[-3000:]}")
        return output

    def expect(self, pattern: str, *command: object, status: int = 0, **variables: str) -> None:
        output = self.run(*command, status=status, cwd=None, **variables)
        if not re.search(pattern, output):
            raise RouteError(f"`{' '.join(map(str, command))}` did not print /{pattern}/, but:\n{output[-3000:]}")

    def copy_checkout(self) -> None:
        """As a repository with one commit, which also holds the changes that are not committed here."""
        listed = self.run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
        for name in listed.splitlines():
            if (ROOT / name).exists():
                (self.checkout / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, self.checkout / name)
        git = ["git", "-c", "user.name=braid", "-c", "user.email=braid@localhost", "-c", "commit.gpgsign=false"]
        for arguments in (["init", "-q", "-b", "main"], ["add", "-A"], ["commit", "-qm", "The checkout"]):
            self.run(*git, *arguments, cwd=self.checkout)

    def delete(self, *folders: Path) -> None:
        for folder in folders:
            shutil.rmtree(folder)

    def newest_torch(self) -> str:
        listed = self.run(sys.executable, "-m", "pip", "index", "versions", "torch")
        return str(re.findall(r"torch \((.*?)\)", listed)[0])

    def add_torch(self, packages: Path, version: str) -> None:
        """What `pip install torch` gives, downloaded once and then linked file by file."""
        download = self.kept / f"torch-{version}"
        if not download.exists():
            partial = self.folder / "download"
            self.run(sys.executable, "-m", "pip", "install", "-q", "--target", partial, f"torch=={version}", "pip")
            partial.rename(download)
        shutil.copytree(download, packages, copy_function=os.link, dirs_exist_ok=True)

    def activate(self, name: str, version: str) -> Path:
        """Makes a virtual environment that holds only that torch, and returns its torch folder."""
        self.run(sys.executable, "-m", "venv", "--without-pip", self.folder / name)
        self.variables["PATH"] = f"{self.folder / name}/bin:{os.environ['PATH']}"
        (packages,) = (self.folder / name).glob("lib/python*/site-packages")
        self.add_torch(packages, version)
        return packages / "torch"

    def pip(self, *arguments: object, **variables: str) -> None:
        self.run("python3", "-m", "pip", "-v", *arguments, status=0, cwd=None, **variables)

    def build(self, name: str, lines: str, sources: list[Path], *options: str) -> Path:
        """Builds a project of a user's, and returns its build folder."""
        project = self.folder / name
        project.mkdir()
        (project / "CMakeLists.txt").write_text(lines)
        for source in sources:
            shutil.copy(source, project / f"main{source.suffix}")
        self.run("cmake", "-S", project, "-B", project / "build", *options)
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or min(8, len(os.sched_getaffinity(0)))
        self.run("cmake", "--build", project / "build", "--parallel", jobs)
        return project / "build"

    def on_ranks(self, pattern: str, count: int, program: Path) -> None:
        """Under torchrun, which an environment with torch has even if braid's program is not installed."""
        launcher = ["python3", "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--no-python"]
        self.expect(pattern, *launcher, f"--nproc-per-node={count}", program)


def manual_project(number: int) -> str:
    """A block of CMake in the manual: find_package for C++, FetchContent's lines, or find_package for C."""
    return str(re.findall(r"```cmake\n([^`]*)```", (ROOT / "docs/installing.md").read_text())[number])


def use_program(trial: Trial, braid: str | Path) -> Path:
    """Trains on four ranks, reads a table with a tokenizer that it downloads, and returns the prefix."""
    prefix = Path(trial.run(braid, "--cmake-prefix").strip())
    shutil.copytree(prefix / "share/braid", trial.folder / "demo")
    trial.run(braid, "train", "demo/configs/quickstart.toml", "--training.steps=30")
    losses = re.findall(r'"loss": ?([\d.]+)', (trial.folder / "demo/runs/quickstart/metrics.jsonl").read_text())
    if not float(losses[-1]) < 0.8 * float(losses[0]):
        raise RouteError(f"the loss did not fall: {losses}")
    (trial.folder / "a.csv").write_text("id,text\n1,Hello world\n")
    trial.expect(r"\b3 tokens", braid, "prepare", "a.csv", "--tokenizer", MODEL, "-o", "a.npy")
    return prefix


def use_package(trial: Trial, prefix: Path, *options: str, first: str = "") -> Path:
    """Builds and runs a program in C++ and one in C, and returns the former. `first` comes before find_package."""
    options = (f"-DCMAKE_PREFIX_PATH={prefix}", *options)
    examples = prefix / "share/braid/examples"
    lines = manual_project(0).replace("find_package(braid", f"{first}\nfind_package(braid")
    program = trial.build("in-cpp", lines, [examples / "three_axes.cpp"], *options) / "my_trainer"
    trial.on_ranks("agree", 8, program)
    trial.on_ranks(
        "found y = 3.000 x",
        2,
        trial.build("in-c", manual_project(2), [examples / "c_collectives.c"], *options) / "my_trainer",
    )
    return program


def use_pip_installation(trial: Trial, torch: Path) -> Path:
    backends = "gloo, nccl" if (torch / "lib/libtorch_cuda.so").exists() else "gloo\n"
    trial.expect(backends, "braid", "--version")
    return use_program(trial, "braid")


def pip_from_the_folder(trial: Trial) -> None:
    """`pip install --no-build-isolation .`; the package; and the messages once torch is replaced by another"""
    newest = trial.newest_torch()
    torch = trial.activate("venv", newest)
    trial.pip("install", "--no-build-isolation", trial.checkout)
    trial.delete(trial.checkout)
    prefix = use_pip_installation(trial, torch)
    program = use_package(trial, prefix)

    trial.delete(*(path for path in torch.parent.iterdir() if path.is_dir() and not path.name.startswith("braid")))
    for file in filter(Path.is_file, torch.parent.iterdir()):
        file.unlink()
    trial.add_torch(torch.parent, OLDEST_TORCH)
    message = f"built for LibTorch {newest}, but .* is (LibTorch )?{OLDEST_TORCH}"
    trial.expect(f"^braid: this braid was {message}.*pip install.*\n$", "braid", "--version", status=2)
    trial.expect(f"^braid: this braid was {message}.*pip install.*\n$", program, status=2)
    trial.expect(message.replace(" .* ", r"[\s\S]*").replace(" ", r"\s+"), "cmake", program.parent, status=1)


def pip_from_a_git_url(trial: Trial) -> None:
    """a plain `pip install git+URL`, on a machine without conda and nvcc"""
    torch = trial.activate("venv", trial.newest_torch())
    folders = trial.variables["PATH"].split(":")
    conda = ("micromamba", "mamba", "conda")
    path = ":".join(folder for folder in folders if not any(Path(folder, name).exists() for name in conda))
    without = {"PATH": path, "MAMBA_EXE": "", "CONDA_EXE": "", "BRAID_CMAKE_ARGS": "-DBRAID_NVCC=OFF"}
    trial.pip("install", f"git+file://{trial.checkout}", **without)
    trial.delete(trial.checkout)
    use_pip_installation(trial, torch)


def wheel(trial: Trial) -> None:
    """`pip wheel` in one environment, and `pip install` of the wheel in another"""
    newest = trial.newest_torch()
    trial.activate("venv", newest)
    trial.pip("wheel", "--no-build-isolation", "--no-deps", "--wheel-dir", "wheels", trial.checkout)
    trial.delete(trial.checkout, trial.folder / "venv")
    torch = trial.activate("other venv", newest)
    trial.pip("install", "--no-index", *(trial.folder / "wheels").iterdir())
    use_package(trial, use_pip_installation(trial, torch))


def archive(trial: Trial) -> None:
    """CPack's archive of what ./run builds, with PyPI's torch of the same version"""
    version = re.findall(r"^LibTorch (.*)$", trial.run(trial.checkout / "run", "--version"), re.MULTILINE)[0]
    cpack = re.findall(r"CMAKE_CPACK_COMMAND:\w+=(.*)", (trial.checkout / "build/CMakeCache.txt").read_text())[0]
    trial.run(cpack, "--config", trial.checkout / "build/CPackConfig.cmake")
    trial.delete(trial.checkout)
    (packed,) = trial.folder.glob("braid-*.tar.gz")
    trial.run("tar", "-xf", packed)
    trial.activate("venv", version)
    use_package(trial, use_program(trial, trial.folder / packed.name.removesuffix(".tar.gz") / "bin/braid"))


def cmake_with(trial: Trial, version: str) -> None:
    torch = trial.activate("venv", version)
    fetching = manual_project(1).replace("<URL of this repository>", f"file://{trial.checkout}")
    lines = manual_project(0).replace("find_package(braid REQUIRED)\n", fetching)
    options = [f"-DCMAKE_PREFIX_PATH={torch}", "-DCMAKE_BUILD_TYPE=Release", "-DBRAID_INSTALL=ON"]
    build = trial.build("fetching", lines, [ROOT / "examples/three_axes.cpp"], *options)
    trial.run("cmake", "--install", build, "--prefix", "prefix")
    trial.delete(trial.checkout, build / "_deps/braid-src")
    trial.on_ranks("agree", 8, build / "my_trainer")
    trial.delete(build.parent)
    # The package of a LibTorch with CUDA demands a CUDA toolkit.
    first = "find_package(Torch REQUIRED)\nlink_libraries(${TORCH_LIBRARIES})" if shutil.which("nvcc") else ""
    use_package(trial, trial.folder / "prefix", f"-DTorch_DIR={torch}/share/cmake/Torch", first=first)


def cmake_oldest(trial: Trial) -> None:
    """FetchContent, and then find_package of what that installs, with the system's compiler and LibTorch 2.11"""
    cmake_with(trial, OLDEST_TORCH)


def cmake_newest(trial: Trial) -> None:
    """the same with the newest LibTorch"""
    cmake_with(trial, trial.newest_torch())


ROUTES: dict[str, Callable[[Trial], None]] = {
    "pip": pip_from_the_folder,
    "git": pip_from_a_git_url,
    "wheel": wheel,
    "archive": archive,
    "cmake-oldest": cmake_oldest,
    "cmake-newest": cmake_newest,
}


def main() -> int:
    routes = "routes:\n" + "\n".join(f"  {name:14}{route.__doc__}" for name, route in ROUTES.items())
    parser = argparse.ArgumentParser(
        "./run test-install", description=__doc__, epilog=routes, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("routes", nargs="*", metavar="ROUTE", help="default: all")
    parser.add_argument("--folder", type=Path, default=ROOT / ".deps/test-install", help="for downloads and logs")
    arguments = parser.parse_args()
    if unknown := set(arguments.routes) - set(ROUTES):
        parser.error(f"there is no route {', '.join(sorted(unknown))}; the choices are {', '.join(ROUTES)}")
    folder = arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)

    failures = 0
    for name in arguments.routes or ROUTES:
        print(f"{name}: {ROUTES[name].__doc__}. Its log is {folder / name}.log", flush=True)
        before = os.times()
        try:
            trial = Trial(folder, name)
            trial.copy_checkout()
            ROUTES[name](trial)
            trial.delete(trial.folder)
            result = "passed"
        except (RouteError, OSError, subprocess.TimeoutExpired) as error:
            print(error)
            failures += 1
            result = "FAILED"
        spent = [after - earlier for earlier, after in zip(before, os.times(), strict=True)]
        print(f"{name}: {result} after {spent[4]:.0f} s, with {sum(spent[:4]):.0f} s of CPU time", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
