"""Adjusts a library when it is imported, and says so if it lacks what Lowtide would adjust."""

import importlib.util
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


def report_missing(library: str, target: str, effect: str) -> None:
    warnings.warn(
        f"This version of {library} has no {target} as Lowtide knows it, so {effect}. Results are "
        "not affected. Please report the version.",
        RuntimeWarning,
        stacklevel=2,
    )


def when_imported(name: str, adjust: Callable[[Any], None]) -> None:
    """Call `adjust` with the module, now or as soon as something else imports it."""
    if name in sys.modules:
        adjust(sys.modules[name])
    elif importlib.util.find_spec(name.partition(".")[0]):
        sys.meta_path.insert(0, _Finder(name, adjust))


class _Finder:
    """Lets the finders behind it find one module, and adjusts that once it has been run."""

    def __init__(self, name: str, adjust: Callable[[Any], None]) -> None:
        self._name, self._adjust = name, adjust

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_adjust(module: Any) -> None:
                execute(module)
                self._adjust(module)

            spec.loader.exec_module = execute_and_adjust  # type: ignore[method-assign]
        return spec
