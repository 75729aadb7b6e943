"""Importing what only some users install."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'this part of anypca needs {error.name}: run pip install ".[{extra}]" in its source',
            name=error.name,
        ) from error
