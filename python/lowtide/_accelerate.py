"""Lets the Hugging Face `Trainer` take `torch_compile_backend="lowtide"`.

Accelerate checks the name against a closed enumeration. This adds a member to it once both packages
are imported, in either order.
"""

import functools
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from typing import Any

from lowtide._patches import report_missing
from lowtide._trainers import fused_head

_MODULE, _NAME = "accelerate.utils.dataclasses", "LOWTIDE"


def register() -> None:
    if _MODULE in sys.modules:
        _add_member(sys.modules[_MODULE])
    elif importlib.util.find_spec("accelerate"):
        sys.meta_path.insert(0, _Finder())


def _add_member(module: Any) -> None:
    if (backends := getattr(module, "DynamoBackend", None)) and issubclass(backends, str):
        member: Any = str.__new__(backends, _NAME)
        member._name_ = member._value_ = _NAME
        backends._value2member_map_.setdefault(_NAME, member)
        _watch_compiles(module.TorchDynamoPlugin)
    else:
        report_missing("Accelerate", "DynamoBackend", "a Trainer needs lowtide.attach")


def _watch_compiles(plugin: Any) -> None:
    """Accelerate asks for these arguments just before it compiles a trainer's model."""
    original = plugin.to_kwargs

    @functools.wraps(original)
    def to_kwargs(self: Any) -> Any:
        if self.backend == _NAME:
            fused_head.install()
        return original(self)

    plugin.to_kwargs = to_kwargs


class _Finder:
    """Adds the name to Accelerate's list when that is imported, if it has not been yet."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != _MODULE:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_add(module: Any) -> None:
                execute(module)
                _add_member(module)

            spec.loader.exec_module = execute_and_add  # type: ignore[method-assign]
        return spec
