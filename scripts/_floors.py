"""Prints pip constraints that hold each dependency at the lowest version that pyproject.toml allows."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
floors: dict[tuple[str, str], tuple[int, ...]] = {}
for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in requirements:
        versions, _, marker = requirement.partition(";")
        name = re.split(r"[^\w.-]", versions)[0]
        if name == project["name"]:
            continue
        floor = re.search(r"[>=~]=\s*(\d+(?:\.\d+)*)", versions)
        if floor is None:
            raise SystemExit(f"{requirement!r} has no lowest version. Give it one with >= in pyproject.toml.")
        # All extras are installed together, so where two name one package, the higher floor holds.
        floors[name, marker] = max(floors.get((name, marker), ()), tuple(map(int, floor[1].split("."))))
for (name, marker), version in sorted(floors.items()):
    print(f"{name}=={'.'.join(map(str, version))}{marker and ';'}{marker}")
