"""Installs one of conda-forge's packages with py-rattler: `python _rattler.py SPEC PREFIX CACHE`.

It is a program of its own so that rattler's native threads never live in a test process, which may fork.
"""

import asyncio
import sys
from pathlib import Path


async def _install(spec: str, prefix: Path, cache: Path) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        [spec],
        gateway=rattler.Gateway(cache_dir=cache / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=False)


if __name__ == "__main__":
    asyncio.run(_install(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])))
