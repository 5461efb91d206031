"""The folder of a local run. Its parties are provisioned as in a deployment, under parties/."""

import hashlib
import json
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from fedq.errors import FedqError
from fedq.job import Job, Timing
from fedq.protocol.identity import check_site_name
from fedq.provisioning.documents import Document, read_invitation
from fedq.provisioning.federation import AGGREGATOR, FederationFolder
from fedq.provisioning.files import read_document, write_document
from fedq_scenarios.out_folder import RESULTS, remove_results
from fedq_sites.approval import approve_in_advance, settings_hash
from fedq_sites.folder import SiteFolder

# A false start: a site could not join, so whatever the others did meanwhile lacks that site.
State = Literal["begun", "false start", "failed", "done"]

_SAMPLED_BYTES = 4 << 20
_SAMPLED_FILES = 200
_ELSEWHERE = "Run it as before to resume it, or give a new --out. Nothing was changed."


@dataclass(frozen=True)
class Plan:
    job: Job
    sites: Mapping[str, Path]
    # FILE.py:NAME, for a `custom` job.
    trainer: str | None = None
    earlier_model: Path | None = None

    def check(self) -> None:
        self.job.require_sites(len(self.sites))
        if len({check_site_name(name).lower() for name in self.sites}) < len(self.sites):
            raise FedqError("Two sites' names differ only in letter case.", "Rename one.")
        if self.job.kind == "custom" and not self.trainer:
            raise FedqError("A `custom` job needs a trainer.", "Add --trainer FILE.py:NAME.")
        if self.job.kind != "custom" and self.trainer:
            raise FedqError(
                f"A `{self.job.kind}` job would not use the trainer.",
                'Set task.kind = "custom", or leave out --trainer.',
            )
        for what, path in self.inputs().items():
            if not path.exists():
                raise FedqError(f"Cannot find {what}: {path} does not exist.")

    def inputs(self) -> dict[str, Path]:
        inputs = {f"the data of site {name}": path for name, path in self.sites.items()}
        if self.trainer:
            inputs["the trainer"] = Path(self.trainer.rpartition(":")[0] or self.trainer)
        if self.earlier_model:
            inputs["the earlier model"] = self.earlier_model
        return {what: path.expanduser().absolute() for what, path in inputs.items()}


class _Input(msgspec.Struct, frozen=True):
    path: str
    sample: str


class _Record(Document, frozen=True):
    state: State
    job: str
    sites: list[str]
    inputs: dict[str, _Input]


class Workspace:
    def __init__(self, out: Path, plan: Plan) -> None:
        self.out = out.absolute()
        self._plan = plan
        self._parties = self.out / "parties"
        self._record_path = self._parties / "_run.json"  # No site can have this name.

    def folder(self, party: str) -> Path:
        return self._parties / party

    def prepare(self, chunk_bytes: int) -> None:
        """Provisions whatever is missing, so an interrupted start is simply repeated."""
        self._check_earlier_run()
        self._fresh = not self._holds_results()
        self.note("begun")
        federation = FederationFolder(self.folder(AGGREGATOR))
        if not federation.exists:
            # Each process is told the broker's real address as it starts.
            pod_size = self._plan.job.groups.min_size
            federation.create("mqtt://127.0.0.1", chunk_bytes=chunk_bytes, pod_size=pod_size)
        sites = {name: SiteFolder(self.folder(name)) for name in self._plan.sites}
        for name, site in sites.items():
            arguments = name, self._plan.sites[name].expanduser(), self._plan.trainer
            site.write_settings(*arguments) if site.exists else site.create(*arguments)
        federation.enroll([site.card(name) for name, site in sites.items()])
        for name, site in sites.items():
            site.join(read_invitation(federation.invitation_path(name)), consents=lambda _: True)
            approve_in_advance(site, self._plan.job)

    def note(self, state: State) -> None:
        write_document(self._record_path, self._record(state))

    def note_failure(self, unable_to_join: Collection[str]) -> None:
        never_in = set(unable_to_join).difference(*self._landed())
        self.note("false start" if self._fresh and never_in else "failed")

    def _record(self, state: State) -> _Record:
        plan = self._plan
        inputs = {what: _Input(str(path), _sample(path)) for what, path in plan.inputs().items()}
        job = settings_hash(msgspec.structs.replace(plan.job, timing=Timing()))
        return _Record(state, job, sorted(plan.sites), inputs)

    def _check_earlier_run(self) -> None:
        if not self._record_path.exists():
            taken = [self.out / name for name in (*RESULTS, "state")]
            for path in (*taken, *self._parties.glob("[!.]*")):
                if path.exists():
                    raise FedqError(
                        f"{path} exists, and no `fedq run` made it.", "Give a new --out."
                    )
            return
        before = read_document(self._record_path, _Record, "the record of a run")
        now = self._record("begun")
        if before.state == "false start":
            self._clear(before)
        elif before.state == "failed" and not self._holds_results():
            if (before.job, before.sites, before.inputs) != (now.job, now.sites, now.inputs):
                self._clear(before)
        elif before.job != now.job:
            raise FedqError(f"{self.out} holds a run of a different job.", _ELSEWHERE)
        elif before.sites != now.sites:
            raise FedqError(
                f"{self.out} holds a run with other sites: {', '.join(before.sites)}.", _ELSEWHERE
            )
        elif changed := _changed_input(before, now):
            raise FedqError(f"{self.out} holds a run, and {changed} is not the same.", _ELSEWHERE)

    def _landed(self) -> Iterator[list[str]]:
        """The sites of each group that has landed."""
        if (ledger := self.out / "ledger.jsonl").exists():
            with ledger.open("rb") as file:
                yield from (json.loads(line)["sites"] for line in file if line.endswith(b"\n"))

    def _holds_results(self) -> bool:
        return (self.out / "results.tsv").exists() or any(self._landed())

    def _clear(self, before: _Record) -> None:
        """A run that failed before it had anything to show makes way for the corrected one."""
        parties = AGGREGATOR, *map(check_site_name, before.sites)
        remove_results(self.out, "state", *(f"parties/{party}" for party in parties))


def _changed_input(before: _Record, now: _Record) -> str | None:
    """Inputs may move. They may be mended too, but only until the run is done."""
    for what, given in now.inputs.items():
        was = before.inputs.get(what)
        if was is None:
            return what
        mended = before.state == "failed" or (before.state == "begun" and was.path == given.path)
        if was.sample != given.sample and not mended:
            return what
    return None


def _sample(path: Path) -> str:
    """Tells one input from another without reading gigabytes: each file's size and both ends."""
    state = hashlib.sha256()
    files = sorted(path.iterdir())[:_SAMPLED_FILES] if path.is_dir() else [path]
    for each in files:
        if each.is_file() and not each.name.startswith(".") and os.access(each, os.R_OK):
            size, step = each.stat().st_size, _SAMPLED_BYTES // len(files)
            with each.open("rb") as file:
                state.update(b"%d:" % size + file.read(step))
                file.seek(max(size - step, step))
                state.update(file.read())
    return state.hexdigest()[:32]
