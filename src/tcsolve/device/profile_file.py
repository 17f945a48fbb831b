"""The file in which `tcsolve tune` stores its measurements. docs/tuning.md describes the format."""

import functools
import json
import os
from collections.abc import Callable
from dataclasses import Field, asdict, fields, replace
from pathlib import Path
from typing import Any

from tcsolve.device.profile import Profile
from tcsolve.errors import warn_caller

FORMAT_VERSION = 1
Entries = dict[str, Any]  # keyed by `Device.kind`
_MAY_BE_ZERO = "column", "own_column", "latency", "room", "int8"
_LEAST, _MOST = 1e-9, 1e9  # no measurement lies outside this range, and the cost model could overflow there
_MOST_ROOM = 0.5


class ProfileWarning(RuntimeWarning):
    """The profile cannot be used. This affects the speed of a solve, but not its accuracy."""


class DamagedProfileError(ValueError):
    """The file is not a profile, or one of its entries is invalid."""


class NewerProfileError(ValueError):
    """The file is in a format of a later release."""


def location() -> Path:
    folder = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    path = os.environ.get("TCSOLVE_PROFILE") or f"{folder}/tcsolve/profile.json"
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises for a user without a home)


def read(path: Path) -> Entries:
    """Return the entries of a profile without validating them. A missing file has no entries."""
    try:
        data = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, RecursionError) as error:
        raise DamagedProfileError(f"it is not JSON: {error}") from error
    match data:
        case {"format_version": int(number)} if number > FORMAT_VERSION:
            raise NewerProfileError(f"it has format {number}, and this tcsolve reads format {FORMAT_VERSION}")
        case {"format_version": 1, "devices": dict(entries)}:
            return entries
    raise DamagedProfileError(f'it needs "format_version": {FORMAT_VERSION} and an object "devices"')


def encode(entries: Entries) -> bytes:
    data = {"format_version": FORMAT_VERSION, "devices": entries}
    return f"{json.dumps(data, indent=2)}\n".encode()


def entry_of(profile: Profile, **measured: Any) -> dict[str, Any]:
    """Return the entry for `profile`. The `measured` values are for people to read; no solve uses them."""
    return {"settings": asdict(profile), "measured": measured}


def profile_of(entry: Any, defaults: Profile) -> Profile:
    """Return the settings of an entry. A missing setting keeps its default, and an unknown one is ignored."""
    if not (isinstance(entry, dict) and isinstance(settings := entry.get("settings"), dict)):
        raise DamagedProfileError('an entry needs an object "settings"')
    known = {f.name: _validated(f, settings[f.name]) for f in fields(Profile) if f.name in settings}
    return replace(defaults, **known)


def _validated(field: Field[Any], value: Any) -> Any:
    if field.type is bool:
        wanted, valid = "true or false", isinstance(value, bool)
    elif field.type is int:
        wanted, valid = "a positive integer", type(value) is int and 1 <= value <= _MOST
    else:
        least = 0 if field.name in _MAY_BE_ZERO else _LEAST
        most = _MOST_ROOM if field.name == "room" else _MOST
        wanted = f"a number from {least:g} to {most:g}"
        valid = type(value) in (int, float) and least <= value <= most
    if not valid:
        raise DamagedProfileError(f'"{field.name}" must be {wanted}, not {json.dumps(value)}')
    return value


def saved(kind: Callable[[], str], defaults: Profile) -> Profile | None:
    """Return the saved settings for a kind of device, or None. An unusable profile causes a warning.

    `kind` is called only if the file has entries, because identifying the CPU takes milliseconds.
    """
    path = location()
    try:
        entries = read(path)
        return profile_of(entries[kind()], defaults) if entries and kind() in entries else None
    except (OSError, DamagedProfileError, NewerProfileError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        advice = "; tcsolve tune writes a new one" if isinstance(error, DamagedProfileError) else ""
        _warn_once(f"The profile {path} cannot be used ({cause}), so the defaults apply{advice}.")
        return None


@functools.cache
def _warn_once(message: str) -> None:
    """Warn only once, although one solve may read the settings of both the CPU and a GPU."""
    warn_caller(ProfileWarning(message))
