"""What is measured. Each module here whose name has no leading underscore gives its cases from `cases()`."""

import importlib
import pkgutil

from benchmarks.speed.case import Case


def all_cases() -> list[Case]:
    names = [each.name for each in pkgutil.iter_modules(__path__) if not each.name.startswith("_")]
    return [case for name in names for case in importlib.import_module(f"{__name__}.{name}").cases()]
