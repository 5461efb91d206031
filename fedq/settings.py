"""Reading settings files into typed tables, with errors that name the setting."""

import difflib
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import inspect

from fedq.errors import FedqError

MAX_SETTINGS_BYTES = 4 << 20
T = TypeVar("T")

# The upper bounds keep out `inf`; `nan` fails every comparison.
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e15)]
NonNegative = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
Fraction = Annotated[float, msgspec.Meta(ge=0, lt=1)]
Count = Annotated[int, msgspec.Meta(ge=1, le=10**9)]


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A table of settings. A misspelt key is an error, never a silent default."""


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_SETTINGS_BYTES + 1)
        if len(raw) > MAX_SETTINGS_BYTES:
            raise FedqError(f"{path} is over the limit of {MAX_SETTINGS_BYTES >> 20} MiB.")
        return tomllib.loads(raw.decode("utf-8-sig"))
    except OSError as error:
        raise FedqError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise FedqError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
    except RecursionError:
        raise FedqError(f"{path} is nested too deeply.") from None
    except ValueError as error:
        raise FedqError(f"{path} is not valid TOML: {error}.") from None


def convert(table: Mapping[str, Any], kind: type[T], source: str) -> T:
    """Check `table` against `kind`. `source` names the file in errors."""
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        place = place.rstrip("`")
        where = f"{source}: {place}" if place else source
        problem = problem.replace("Object contains unknown field", "unknown setting")
        problem = problem.replace("Object missing required field", "missing setting")
        cause = f"{where}: {problem[0].lower()}{problem[1:].rstrip('.')}."
        raise FedqError(cause, _suggest(problem, place, kind)) from None
    except FedqError as error:
        raise FedqError(f"{source}: {error.cause}", error.remedy) from None


def _suggest(problem: str, place: str, kind: type) -> str:
    types = [inspect.type_info(kind)]
    for key in re.findall(r"[a-z_]\w*", place):
        owners = list(_structs(types))
        if tags := [str(owner.tag) for owner in owners if owner.tag_field == key]:
            return f"Choose one of: {', '.join(tags)}."
        types = [f.type for owner in owners for f in owner.fields if f.encode_name == key]
    if unknown := re.match(r"unknown setting `(.*)`", problem):
        known = sorted({f.encode_name for owner in _structs(types) for f in owner.fields})
        close = difflib.get_close_matches(unknown[1].lower(), [k for k in known if k != unknown[1]])
        return f"Did you mean `{close[0]}`?" if close else f"Known here: {', '.join(known)}."
    choices = [v for t in _leaves(types) if isinstance(t, inspect.LiteralType) for v in t.values]
    return f"Choose one of: {', '.join(map(str, choices))}." if choices else ""


def _structs(types: list[inspect.Type]) -> Iterator[inspect.StructType]:
    return (leaf for leaf in _leaves(types) if isinstance(leaf, inspect.StructType))


def _leaves(types: list[inspect.Type]) -> Iterator[inspect.Type]:
    for each in types:
        if isinstance(each, inspect.UnionType):
            yield from _leaves(list(each.types))
        elif isinstance(each, inspect.CollectionType):
            yield from _leaves([each.item_type])
        else:
            yield each
