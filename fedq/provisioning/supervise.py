"""Running a party's service, and starting it again whenever its files change."""

import asyncio
import contextlib
import signal
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import structlog

from fedq.errors import FedqError
from fedq.provisioning.check import expiry_warning
from fedq.provisioning.party import Party

POLL_S = 0.25
_DAY_S = 86400
log = structlog.get_logger()
T = TypeVar("T")

# Reads the party's files, and returns the service that they describe.
Prepare = Callable[[], Coroutine[Any, Any, T]]


def supervise(party: Party[Any], prepare: Prepare[T], *also_watched: Path) -> T | None:
    """Returns what the service does, or None if Ctrl-C or SIGTERM stopped it."""
    watched = (party.settings_path, party.membership_path, party.certificate_path, *also_watched)

    async def main() -> T:
        if task := asyncio.current_task():
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        reminder = asyncio.create_task(_remind_of_expiry(party))
        try:
            return await _serve(prepare, watched)
        finally:
            reminder.cancel()

    try:
        return asyncio.run(main())
    except (KeyboardInterrupt, asyncio.CancelledError):
        return None


def _stamps(paths: Sequence[Path]) -> list[tuple[int, int, int] | None]:
    def stamp(path: Path) -> tuple[int, int, int] | None:
        with contextlib.suppress(FileNotFoundError):
            found = path.stat()
            return found.st_ino, found.st_size, found.st_mtime_ns
        return None

    return [stamp(path) for path in paths]


async def _serve(prepare: Prepare[T], watched: Sequence[Path]) -> T:
    seen, service = _stamps(watched), prepare()
    while True:
        task = asyncio.create_task(service)
        try:
            while not task.done() and _stamps(watched) == seen:
                await asyncio.wait([task], timeout=POLL_S)
            if task.done():
                return task.result()
        finally:
            task.cancel()
            await asyncio.wait([task])
        stamps = zip(watched, seen, _stamps(watched), strict=True)
        changed = [path.name for path, before, now in stamps if before != now]
        log.info("reconnecting to take up a change", files=changed)
        await asyncio.sleep(POLL_S)  # An editor or a command may be halfway through its files.
        seen = _stamps(watched)
        try:
            service = prepare()
        except (FedqError, OSError) as error:
            # Not on under the old settings: the edit may have been meant to tighten the policy.
            log.error("paused until the settings are put right", cause=str(error))
            service = _never()


async def _never() -> NoReturn:
    while True:
        await asyncio.sleep(_DAY_S)


async def _remind_of_expiry(party: Party[Any]) -> None:
    while True:
        with contextlib.suppress(FedqError):  # The connection reports a damaged certificate.
            if warning := expiry_warning(party):
                log.warning(warning)
        await asyncio.sleep(_DAY_S)
