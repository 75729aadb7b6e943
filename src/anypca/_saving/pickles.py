"""Pickles, which hold the fields of the schema and name nothing private."""

import copyreg
from typing import Any

from anypca._saving.migrations import upgraded
from anypca._saving.schema import FORMAT, NAMES, build, check_format, fields_of


def restore(format: int, kind: str, fields: dict[str, Any]) -> Any:
    """Rebuild a stored object. Pickles call this, and a program has no need to.

    It is the one name to allow in an unpickler that restricts what a model may name.

    Args:
        format: The number of the format that `fields` is in.
        kind: What was stored, such as "Model".
        fields: Its arrays and settings, by their stored names.

    Raises:
        ValueError: If a later release stored it, in a form that this one does not know.
    """
    check_format(format)
    if format < FORMAT:
        return upgraded(kind, fields)
    return build(kind, fields)


def _reduce(value: Any) -> tuple[Any, ...]:
    return restore, (FORMAT, NAMES[type(value)], fields_of(value))


restore.__module__ = "anypca"
for cls in NAMES:
    copyreg.pickle(cls, _reduce)
