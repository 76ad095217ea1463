"""braid's program, C++ library and CMake package, which lie in this folder. There is no Python interface."""

import importlib.util
import os
import signal
import sys

cmake_prefix_path = os.path.dirname(__file__)
"""The folder for CMAKE_PREFIX_PATH, which `braid --cmake-prefix` prints too."""


def main() -> None:
    """The `braid` command: becomes the program, on the LibTorch inside this environment's torch."""
    torch = importlib.util.find_spec("torch")
    if torch is not None and torch.origin is not None and not os.environ.get("LibTorch_ROOT"):  # noqa: SIM112
        os.environ["LibTorch_ROOT"] = os.path.dirname(torch.origin)  # noqa: SIM112
    # Python ignores these signals, and the program and its children would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    program = os.path.join(cmake_prefix_path, "bin", "braid")
    os.execv(program, [program, *sys.argv[1:]])
