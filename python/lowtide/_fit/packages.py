"""Imports the libraries that only `lowtide fit` needs."""

import importlib
from typing import Any


def need(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise ValueError(f"this needs {error.name}: pip install 'lowtide[fit]'") from None
