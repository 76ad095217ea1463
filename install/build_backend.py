"""What pip calls to build braid: a build backend (PEP 517) that needs only Python's standard library.

LibTorch has no stable binary interface, so a wheel is for one release of torch. That is always the torch of the
environment that pip runs in. The backend installs no torch of its own, also when pip isolates the build.
"""

import base64
import contextlib
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NAME = "braid_torch"
VERSION = re.findall(r'kVersion = "(.*)"', (ROOT / "include/braid/version.h").read_text(encoding="utf-8"))[0]
TAG = "py3-none-" + re.sub(r"[-.]", "_", sysconfig.get_platform())

FIND_TORCH = """
import sys; del sys.path[0]
import importlib.metadata, importlib.util, json
print(json.dumps([importlib.metadata.version("torch"), importlib.util.find_spec("torch").origin]))
"""


@dataclass
class Torch:
    version: str  # without a local part such as +cpu
    folder: Path

    @property
    def has_cuda(self) -> bool:
        return (self.folder / "lib/libtorch_cuda.so").exists()

    @property
    def braid_version(self) -> str:
        return f"{VERSION}+torch{self.version}.{'cuda' if self.has_cuda else 'cpu'}"


def fail(message: str) -> SystemExit:
    return SystemExit(f"\nbraid: {message}")


def user_environment() -> dict[str, str]:
    """The variables without those by which pip hides the environment's packages. `python3` is this Python."""
    variables = dict(os.environ)
    if "pip-build-env" in variables.get("PYTHONPATH", ""):
        del variables["PYTHONPATH"]
        variables.pop("PYTHONNOUSERSITE", None)
    variables["PATH"] = f"{Path(sys.executable).parent}:{variables.get('PATH', os.defpath)}"
    return variables


def output_of(*command: str | Path) -> str:
    """Empty if the command fails or does not exist."""
    try:
        return subprocess.run(command, env=user_environment(), capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def release(text: str) -> tuple[int, ...]:
    """The first version number in the text."""
    found = re.search(r"\d+(\.\d+)*", text)
    return tuple(map(int, found[0].split("."))) if found else ()


def find_torch() -> Torch:
    if sys.platform != "linux":
        raise fail("braid runs on Linux only")
    found = output_of(sys.executable, "-c", FIND_TORCH)
    if not found:
        raise fail(
            f"braid is built against the torch of its environment, and {sys.executable} has no torch. Run\n\n"
            "    pip install torch && pip install --no-build-isolation SOURCE\n\n"
            "with braid's folder or git URL as SOURCE."
        )
    version, module = json.loads(found)
    if release(version) < (2, 11):
        raise fail(f"braid needs torch 2.11 or later, but this environment has {version}. Run `pip install -U torch`.")
    return Torch(version.partition("+")[0], Path(module).parent)


def find_compiler() -> str:
    if os.environ.get("CXX"):
        return os.environ["CXX"]
    for name in ["c++", *(f"g++-{major}" for major in range(12, 20))]:
        if release(output_of(name, "-dumpversion")) >= (12,):
            return name
    raise fail(
        "braid needs g++ 12 or later. Install it (`apt-get install g++-12`, or `conda install -c conda-forge gxx`), "
        "or name a compiler in CXX."
    )


def job_count() -> str:
    """One compiler for each core, but no more than fit in memory at 2 GB each."""
    kilobytes = int(re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[0])
    fit = max(1, min(len(os.sched_getaffinity(0)), kilobytes // 2_000_000))
    return os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(fit)


def make_work_folder() -> Path:
    """A new, private folder. Its name is not random, so that ccache can serve a second build. It is not in /tmp:
    conda-forge's OpenSSL goes on looking for its settings where it was unpacked, and any user could put some there."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    with contextlib.suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
    if not os.access(cache, os.W_OK):
        cache = Path(sys.prefix)
    number = 0
    while True:
        folder = cache.absolute() / f"braid-build-{number}"
        try:
            folder.mkdir(mode=0o700)
            return folder
        except FileExistsError:
            number += 1


def build(torch: Torch, work: Path, prefix: Path) -> None:
    variables = user_environment() | {"CXX": find_compiler()}
    variables.pop("DESTDIR", None)

    def run(purpose: str, *command: str | Path) -> None:
        if subprocess.run(command, env=variables, stdin=subprocess.DEVNULL).returncode != 0:
            raise fail(f"{purpose} has failed; the cause is above. docs/installing.md lists what the build needs.")

    if release(output_of("cmake", "--version")) < (3, 25) or not output_of("ninja", "--version"):
        run("getting CMake and Ninja", "bash", ROOT / "scripts/fetch.sh", "cmake", work / "tools")
        variables["PATH"] = f"{work}/tools/cmake/data/bin:{work}/tools/bin:{variables['PATH']}"

    # Through a link, every build names its sources by the same path, wherever pip has cloned them.
    (work / "source").symlink_to(ROOT)
    options = ["-GNinja", f"-DLibTorch_ROOT={torch.folder}", f"-DBRAID_CUDA={'ON' if torch.has_cuda else 'OFF'}"]
    options += ["-DBRAID_WHEEL=ON", "-DBRAID_TESTS=OFF", "-DBRAID_FETCH=ALWAYS", "-DCMAKE_INSTALL_LIBDIR=lib"]
    options += ["-DCMAKE_BUILD_TYPE=Release", "-DBRAID_REQUIRE_ALL=ON"]
    options += shlex.split(os.environ.get("BRAID_CMAKE_ARGS", ""))
    print(f"braid: building against torch {torch.version} in {torch.folder}", flush=True)
    run("configuring", "cmake", "-S", work / "source", "-B", work / "build", *options)
    run("compiling", "cmake", "--build", work / "build", "--parallel", job_count())
    run("gathering the files", "cmake", "--install", work / "build", "--prefix", prefix)


def write_metadata(torch: Torch, folder: Path) -> Path:
    info = folder / f"{NAME}-{torch.braid_version}.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: braid-torch\nVersion: {torch.braid_version}\n"
        "Summary: Composable distributed training for LibTorch: the program, the library and its CMake package\n"
        f"Requires-Python: >=3.10\nRequires-Dist: torch=={torch.version}\n"
    )
    (info / "WHEEL").write_text(f"Wheel-Version: 1.0\nGenerator: braid\nRoot-Is-Purelib: false\nTag: {TAG}\n")
    (info / "entry_points.txt").write_text(f"[console_scripts]\nbraid = {NAME}:main\n")
    return info


def write_wheel(contents: Path, info: Path, path: Path) -> None:
    record = []
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=3, strict_timestamps=False) as wheel:
        for file in sorted(filter(Path.is_file, contents.rglob("*")), key=lambda file: (file.parent == info, file)):
            digest = base64.urlsafe_b64encode(hashlib.sha256(file.read_bytes()).digest()).decode().rstrip("=")
            record.append(f"{file.relative_to(contents)},sha256={digest},{file.stat().st_size}\n")
            wheel.write(file, file.relative_to(contents))
        wheel.writestr(f"{info.name}/RECORD", "".join(record) + f"{info.name}/RECORD,,\n")


def refuse_settings(config_settings: dict[str, str] | None) -> None:
    if config_settings:
        raise fail(f"the build takes no --config-settings, but got {config_settings}. Use BRAID_CMAKE_ARGS.")


def prepare_metadata_for_build_wheel(metadata_directory: str, config_settings: dict[str, str] | None = None) -> str:
    refuse_settings(config_settings)
    return write_metadata(find_torch(), Path(metadata_directory)).name


def build_wheel(
    wheel_directory: str, config_settings: dict[str, str] | None = None, metadata_directory: str | None = None
) -> str:
    refuse_settings(config_settings)
    torch = find_torch()
    wheel = Path(wheel_directory) / f"{NAME}-{torch.braid_version}-{TAG}.whl"
    work = make_work_folder()
    try:
        contents = work / "wheel"
        build(torch, work, contents / NAME)
        shutil.copy(ROOT / "install" / NAME / "__init__.py", contents / NAME)
        write_wheel(contents, write_metadata(torch, contents), wheel)
    finally:
        shutil.rmtree(work)
    return wheel.name


def build_sdist(sdist_directory: str, config_settings: dict[str, str] | None = None) -> str:
    raise fail("there is no source distribution. Install from the folder or a git URL, or run `pip wheel --no-deps .`")
