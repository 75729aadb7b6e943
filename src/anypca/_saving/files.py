"""Models in safetensors files.

A file holds the arrays under their names in the schema, and under the metadata key "anypca" a
JSON description of everything else, with the format's version and a checksum.
"""

import contextlib
import datetime
import json
import os
import secrets
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from anypca._backend import Array, backend_of, is_array
from anypca._backend.numpy import NUMPY
from anypca._extras import require
from anypca._fitting.moments import Moments
from anypca._input.features import Features
from anypca._kernel.model import KernelModel
from anypca._model.model import Model
from anypca._model.rotation import Rotation
from anypca._model.whitening import Whitening
from anypca._saving.pickles import restore
from anypca._saving.schema import FORMAT, NAMES, ONLY_IN_PICKLES, check_format, fields_of

Saved = Model | KernelModel | Whitening | Rotation | Moments


def save(model: Saved, path: str | os.PathLike[str]) -> None:
    """Write a safetensors file, which holds no code and opens in any library and later release.

    If writing fails, a file that was already there stays whole.

    Args:
        model: A `Model`, `KernelModel`, `Whitening`, `Rotation` or `Moments`, or a stack of them.
        path: The file to write.

    Raises:
        TypeError: If the model has a kernel function. Pickle such a model instead.
    """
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
    if isinstance(model, Moments):
        model = _in_float64(model)
    arrays: dict[str, np.ndarray] = {}
    fields = _describe(model, "", arrays)
    header = {"format": FORMAT, "model": fields, "checksum": _checksum(fields, arrays)}
    _write_atomically(Path(path).resolve(), writer.save(arrays, {"anypca": json.dumps(header)}))


def load(path: str | os.PathLike[str], like: Array | None = None) -> Any:
    """Read what `save` wrote, in this release or an earlier one.

    Args:
        path: The file to read.
        like: An array whose library, device and precision the result takes, as in `Model.to`.
            By default the result is in NumPy.

    Returns:
        An object of the class that was saved.

    Raises:
        ValueError: If the file is damaged, or is in the format of a later release.
    """
    safetensors = require("safetensors", "save")
    open(path, "rb").close()  # Python's errors for a missing file name it, and say why.
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = _read_header(file.metadata())
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header["checksum"] != _checksum(header["model"], arrays):
            raise ValueError("it is inconsistent, as its contents do not match their checksum")
        model = _rebuild(header["model"], arrays, header["format"])
    except safetensors.SafetensorError as error:
        cause = f"it is truncated, or is not a safetensors file ({error})"
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        cause = f"its description is damaged ({error!r})"
    except ValueError as error:
        cause = str(error)
    else:
        return model if like is None else model.to(like)
    raise ValueError(f"cannot load {os.fspath(path)}: {cause}")


def _read_header(metadata: dict[str, str] | None) -> dict[str, Any]:
    if metadata is None or "anypca" not in metadata:
        raise ValueError("it is a safetensors file, but anypca.save did not write it")
    header = json.loads(metadata["anypca"])
    check_format(header["format"])
    return header


def _in_float64(moments: Moments) -> Moments:
    """In NumPy, with one float for each number where their device needed two."""
    summary = moments.summary
    if summary is None or summary.low is None:
        return moments
    whole = summary.converted(NUMPY, summary.is_single).apply(lambda statistics: statistics)
    return moments._replace(summary=summary._replace(high=whole, low=None))


def _describe(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    """`value` in JSON. Its arrays go into `arrays`, under names that start with `name`."""
    if type(value) in NAMES:
        fields = {}
        for key, item in fields_of(value).items():
            if isinstance(value, Features):
                fields[key] = _describe_label(item)
            elif key not in ONLY_IN_PICKLES:
                fields[key] = _describe(item, f"{name}{key}.", arrays)
        return {"kind": NAMES[type(value)], "fields": fields}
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


def _rebuild(description: Any, arrays: dict[str, np.ndarray], format: int) -> Any:
    if isinstance(description, list):
        return tuple(_rebuild(item, arrays, format) for item in description)
    if not isinstance(description, dict):
        return description
    if "time" in description:
        return datetime.datetime.fromisoformat(description["time"])
    if "array" in description:
        return arrays[description["array"]]
    fields = {name: _rebuild(item, arrays, format) for name, item in description["fields"].items()}
    return restore(format, description["kind"], fields)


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
