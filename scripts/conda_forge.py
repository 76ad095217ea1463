"""conda_forge.py PREFIX SPEC...: installs packages from conda-forge with py-rattler, on a machine without conda."""

import asyncio
import sys
from pathlib import Path

import rattler


async def install(prefix: Path, specs: list[str]) -> None:
    cache = prefix.parent / "conda-cache"
    records = await rattler.solve(
        ["conda-forge"], specs, rattler.Gateway(cache), virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=False)


if __name__ == "__main__":
    try:
        asyncio.run(install(Path(sys.argv[1]), sys.argv[2:]))
    except Exception as error:  # py-rattler's errors have no common base.
        sys.exit(f"cannot install from conda-forge: {error}")
