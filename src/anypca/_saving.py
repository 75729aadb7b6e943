"""Models in safetensors files.

A file holds the arrays under their field names, and under the metadata key "anypca" a JSON
description of everything else, with the format's version and a checksum.
"""

import contextlib
import dataclasses
import datetime
import json
import os
import secrets
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from anypca._backend import Tree, backend_of, is_array
from anypca._data.accumulator import Scatter
from anypca._data.statistics import Statistics
from anypca._data.summary import Factor, Summary
from anypca._extras import require
from anypca._fitting.moments import Moments
from anypca._input.features import Features
from anypca._kernel.functions import Kernel
from anypca._kernel.model import KernelModel
from anypca._model.model import FLOAT64_EPSILON, Model
from anypca._model.rotation import Rotation
from anypca._model.spectrum import solver_code
from anypca._model.whitening import Whitening

FORMAT = 1
Saved = Model | KernelModel | Whitening | Rotation | Moments
_KINDS = {
    kind.__name__: kind
    for kind in (
        Model,
        KernelModel,
        Whitening,
        Rotation,
        Moments,
        Kernel,
        Summary,
        Statistics,
        Scatter,
        Factor,
    )
}


def save(model: Saved, path: str | os.PathLike[str]) -> None:
    """Write any kind of model, whitening or moments. If that fails, an old file stays whole."""
    writer = require("safetensors.numpy", "save")
    if not isinstance(model, Saved):
        raise TypeError(
            f"save takes a Model, KernelModel, Whitening, Rotation or Moments, "
            f"not {type(model).__name__}"
        )
    if isinstance(model, KernelModel) and callable(model.kernel):
        raise TypeError(
            "a model with a kernel function cannot be saved, since files hold no code; pickle it"
        )
    arrays: dict[str, np.ndarray] = {}
    fields = _describe(model, "", arrays)
    header = {"format": FORMAT, "model": fields, "checksum": _checksum(fields, arrays)}
    _write_atomically(Path(path).resolve(), writer.save(arrays, {"anypca": json.dumps(header)}))


def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Read what `save` wrote: into NumPy, or as `model.to(like)` would give it."""
    safetensors = require("safetensors", "save")
    open(path, "rb").close()  # Python's errors for a missing file name it, and say why.
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = _read_header(file.metadata())
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header["checksum"] != _checksum(header["model"], arrays):
            raise ValueError("it is inconsistent, as its contents do not match their checksum")
        model = _rebuild(header["model"], arrays)
    except safetensors.SafetensorError as error:
        cause = f"it is truncated, or is not a safetensors file ({error})"
        raise ValueError(f"cannot load {os.fspath(path)}: {cause}") from None
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(
            f"cannot load {os.fspath(path)}: its description is damaged ({error!r})"
        ) from None
    except ValueError as error:
        raise ValueError(f"cannot load {os.fspath(path)}: {error}") from None
    return model if like is None else model.to(like)


def _read_header(metadata: dict[str, str] | None) -> dict[str, Any]:
    if "anypca" not in (metadata or {}):
        raise ValueError("it is a safetensors file, but anypca.save did not write it")
    header = json.loads(metadata["anypca"])  # type: ignore[index]
    if header["format"] > FORMAT:
        raise ValueError(
            f"its format, {header['format']}, is newer than this release's {FORMAT}; upgrade anypca"
        )
    return header


def _describe(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(value, Features):
        return {"features": {key: _describe_label(item) for key, item in vars(value).items()}}
    if isinstance(value, Tree):
        names = [field.name for field in dataclasses.fields(value) if field.name != "ties"]  # type: ignore[arg-type]
        fields = {n: _describe(getattr(value, n), f"{name}{n}.", arrays) for n in names}
        return {"kind": type(value).__name__, "fields": fields}
    if isinstance(value, tuple):
        return [_describe(item, f"{name}{i}.", arrays) for i, item in enumerate(value)]
    if not is_array(value):
        return value
    # safetensors ignores strides.
    arrays[name[:-1]] = np.array(backend_of(value).to_numpy(value), order="C")
    return {"array": name[:-1]}


def _describe_label(label: Any) -> Any:
    """A column label in JSON. One of a type that JSON cannot hold is kept as text."""
    if isinstance(label, tuple):
        return [_describe_label(item) for item in label]
    if isinstance(label, np.number | np.bool_):
        return label.item()
    if isinstance(label, datetime.datetime) and not getattr(label, "nanosecond", 0):
        return {"time": label.isoformat()}
    return label if isinstance(label, int | float | None) else str(label)


def _rebuild(description: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(description, list):
        return tuple(_rebuild(item, arrays) for item in description)
    if not isinstance(description, dict):
        return description
    if "time" in description:
        return datetime.datetime.fromisoformat(description["time"])
    if "features" in description:
        return Features(**{key: _rebuild(v, arrays) for key, v in description["features"].items()})
    if "array" in description:
        return arrays[description["array"]]
    fields = {name: _rebuild(value, arrays) for name, value in description["fields"].items()}
    return _KINDS[description["kind"]](**_upgraded(description["kind"], fields))


def _upgraded(kind: str, fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of an object of release 0.1.0, as they are now."""
    if "feature_axis" in fields:
        fields["features"] = Features(
            axis=fields.pop("feature_axis"),
            labels=(fields.pop("feature_names"),),
            library=fields.pop("frame_library", None),
        )
    if "solver" in fields:
        fields["solver_code"] = solver_code(fields.pop("solver"))
        fields["max_components"] = float(fields["max_components"])
    if kind == "Model" and "column_sizes" not in fields:
        fields["column_sizes"] = np.ones_like(fields["mean"])
        fields["epsilon"] = FLOAT64_EPSILON  # With this, every direction has the highest floor.
    return fields


def _checksum(fields: Any, arrays: dict[str, np.ndarray]) -> int:
    layout = {name: (a.dtype.name, a.shape) for name, a in arrays.items()}
    checksum = zlib.crc32(json.dumps([fields, layout], sort_keys=True).encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].tobytes(), checksum)
    return checksum


def _write_atomically(path: Path, contents: bytes) -> None:
    draft = path.with_name(f".anypca-{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                draft.chmod(path.stat().st_mode)
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)
