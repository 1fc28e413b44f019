"""The source files of the packages in the wheel."""

import tomllib
from pathlib import Path

import redeliver

# Of whichever checkout is imported, so that a release can be described by putting it on PYTHONPATH.
ROOT = Path(redeliver.__file__).parent.parent
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
SHIPPED = PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]


def modules(folders=SHIPPED, root=ROOT):
    """{dotted name: file}"""
    found = {}
    for folder in folders:
        for file in sorted((root / folder).rglob("*.py")):
            parts = file.relative_to((root / folder).parent).with_suffix("").parts
            found[".".join(parts[:-1] if parts[-1] == "__init__" else parts)] = file
    return found


def is_public(module):
    return not any(part.startswith("_") for part in module.split("."))
