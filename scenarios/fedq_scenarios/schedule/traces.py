"""A recorded link: a table of `time` and `online`, or of each window's `start` and `end`."""

import math
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from fedq.errors import FedqError

if TYPE_CHECKING:
    from fedq.tables import Table

_STATES = {"1": True, "yes": True, "true": True, "up": True, "online": True}
_STATES |= {"0": False, "no": False, "false": False, "down": False, "offline": False}
_SERIAL_DAYS = 36_000, 60_000  # From 1998 to 2064.


def read_trace(path: Path) -> list[tuple[float, float]]:
    """When the link was up, in seconds. Dates count from the earliest; the last state lasts."""
    from fedq.tables import read_table

    table = read_table(path)
    time, start, end = (_find(table, name) for name in ("time", "start", "end"))
    if time and "online" in table:
        (times,) = _seconds(table, time)
        changes = sorted(zip(times, _states(table), strict=True), key=lambda change: change[0])
        stops = [at_s for at_s, _ in changes[1:]] + [math.inf]
        return [(a, b) for (a, up), b in zip(changes, stops, strict=True) if up and a < b]
    if start and end:
        windows = list(zip(*_seconds(table, start, end), strict=True))
        for row, (first, last) in enumerate(windows):
            if last < first:
                raise FedqError(f"{_place(table, row, end)}: the window ends before it starts.")
        return windows
    raise FedqError(
        f"{path} is not a link's trace: its columns are {', '.join(table.names[:10])}.",
        "Give `time` and `online`, or `start` and `end`.",
    )


def _find(table: "Table", name: str) -> str | None:
    return next((each for each in (name, f"{name}_s") if each in table), None)


def _place(table: "Table", row: int, name: str) -> str:
    return f"{table.path}, row {table.row_numbers[row]}, column `{name}`"


def _states(table: "Table") -> list[bool]:
    cells = zip(table.text("online"), table.cells("online").numbers, strict=True)
    states = []
    for row, (text, number) in enumerate(cells):
        state = bool(number) if number in (0, 1) else _STATES.get((text or "").lower())
        if state is None:
            raise FedqError(f"{_place(table, row, 'online')}: expected 1 or 0, or up or down.")
        states.append(state)
    return states


def _seconds(table: "Table", *names: str) -> list[list[float]]:
    if not any(table.cells(name).is_text.any() for name in names):
        columns = [table.numbers(name).tolist() for name in names]
        for name, column in zip(names, columns, strict=True):
            for row in (row for row, value in enumerate(column) if not 0 <= value <= 1e11):
                raise FedqError(f"{_place(table, row, name)}: the time is missing or out of range.")
        earliest, latest = min(map(min, columns)), max(map(max, columns))
        if _SERIAL_DAYS[0] < earliest and latest < _SERIAL_DAYS[1] and not names[0].endswith("_s"):
            raise FedqError(
                f"{table.path}: `{names[0]}` could be seconds, or a spreadsheet's count of days.",
                f"Save the cells as dates; or, if they are seconds, name the column {names[0]}_s.",
            )
        # Nobody records thirty years: these are Unix times.
        origin = earliest if earliest > 1e9 else 0
    else:
        columns = [[_date(table, row, n, c) for row, c in enumerate(table.text(n))] for n in names]
        origin = min(map(min, columns))
    return [[value - origin for value in column] for column in columns]


def _date(table: "Table", row: int, name: str, cell: str | None) -> float:
    try:
        moment = datetime.fromisoformat((cell or "").replace("/", "-"))
    except ValueError:
        raise FedqError(
            f"{_place(table, row, name)}: cannot read the time.",
            "Write seconds, or a date like 2026-03-04 22:00:00. Day or month first is ambiguous.",
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
