"""Files and pickles. `schema` says what they hold, and `migrations` opens those of 0.1.0."""

from anypca._saving.files import load, save
from anypca._saving.pickles import restore

__all__ = ["load", "restore", "save"]
