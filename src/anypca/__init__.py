"""Principal component analysis for the array you already hold, on the device where it lies."""

import importlib
from typing import Any

from anypca._contract import AccuracyWarning
from anypca._fitting.fit import fit, fit_transform, whiten
from anypca._fitting.moments import Moments, moments
from anypca._fitting.stream import fit_stream
from anypca._fitting.svd import svd
from anypca._kernel.fit import fit_kernel
from anypca._kernel.model import KernelModel
from anypca._model.model import Model
from anypca._model.rotation import Rotation
from anypca._model.whitening import Whitening
from anypca._saving import load, restore, save

__all__ = [
    "AccuracyWarning",
    "KernelModel",
    "Model",
    "Moments",
    "Rotation",
    "Whitening",
    "fit",
    "fit_kernel",
    "fit_stream",
    "fit_transform",
    "load",
    "moments",
    "restore",
    "save",
    "svd",
    "whiten",
]


def __getattr__(name: str) -> Any:
    # These import frameworks, so they load on first use.
    if name in ("bench", "plot", "sklearn", "torch"):
        return importlib.import_module(f"anypca.{name}")
    raise AttributeError(f"module 'anypca' has no attribute {name!r}")
