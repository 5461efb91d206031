"""`fedq status FED`, or of a job's own folder. When nothing is landing, it says why."""

from pathlib import Path

import msgspec

from fedq.contract import Charge
from fedq.provisioning.check import expiry_warning
from fedq.provisioning.federation import FederationFolder
from fedq.provisioning.status_file import (
    Status,
    dropped_line,
    link_problems,
    read_status,
    roster_line,
    roster_status,
)
from fedq_aggregator.report.plot import spoken
from fedq_aggregator.results import reported_epsilon

party = FederationFolder
# Training that has landed a group this recently needs no explaining.
_QUIET_S = 5.0
_MOST_NAMES = 8
_OUT_OF_THE_JOB = {
    "awaiting_approval": "Waiting for their operators to run `fedq site approve`: {}.",
    "failed": "Refused the job by policy, or failed; `fedq status` there says why: {}.",
    "left": "Left the job: {}.",
    "spent": "Have spent the job's privacy budget: {}.",
    "opening": "Still opening their data: {}.",
}


def status_of(folder: Path) -> Status:
    federation = FederationFolder(folder)
    if not federation.exists:
        return _job_status(folder)
    found = _job_status(federation.newest_job())
    found["roster"] = roster_status(federation.membership().roster)
    found["why"] += filter(None, [expiry_warning(federation)])
    return found


def _job_status(out: Path | None) -> Status:
    status = read_status(out) if out else {"running": False}
    status = {"role": "aggregator", "job": None, "version": 0, "sites": {}, **status}
    for site in status["sites"].values():
        delta = status["job"]["settings"]["privacy"]["delta"]
        charges = msgspec.convert(site["charges"], tuple[Charge, ...])
        site["epsilon"] = reported_epsilon(charges, delta) if charges else None
        site["online"] &= status["running"] and status["connected"]
    status["out"] = str(out) if out else None
    return status | {"why": _why(status)}


def _why(status: Status) -> list[str]:
    if status.get("cause"):
        return [f"The job failed. {status['cause']}"]
    if not status["running"]:
        if not status["job"]:
            return ["No job is running. Start one with `fedq aggregator run`."]
        if status["phase"] == "ending":
            return [f"The job is done. Its results are in {status['out']}."]
        return ["The job is stopped. The command that began it resumes it."]
    why = link_problems(status)
    landing = status["version"] and status["since_landing_s"] < _QUIET_S
    if not status["connected"] or status["phase"] == "ending":
        return why
    why += _missing_sites(status["sites"])
    return why if landing else why + _what_is_awaited(status)


def _missing_sites(sites: dict[str, Status]) -> list[str]:
    offline = [name for name, site in sites.items() if not site["online"]]
    why = [f"Offline: {_listed(offline)}. `fedq check` there finds the cause."] if offline else []
    for state, sentence in _OUT_OF_THE_JOB.items():
        if names := [n for n, site in sites.items() if site["online"] and site["state"] == state]:
            why.append(sentence.format(_listed(names)))
    if behind := [name for name, site in sites.items() if site["roster_is_behind"]]:
        why.append(f"Have yet to accept the newest roster: {_listed(behind)}.")
    return why


def _what_is_awaited(status: Status) -> list[str]:
    least = status["job"]["settings"]["groups"]["min_size"]
    able = {n: s for n, s in status["sites"].items() if s["online"] and s["state"] == "joined"}
    why = []
    if len(able) < least:
        why.append(f"A group needs {least} sites, and {len(able)} can take part now.")
    elif status["phase"] == "joining":
        why.append("The job has enough sites, and gives the others time to join.")
    for question in status["questions"]:
        awaited = _listed(question["waiting_for"]) or "the sites to agree on a roster"
        why.append(f"The question `{question['name']}` waits for {awaited}.")
    if awaited_uploads := sorted({n for group in status["groups"] for n in group["waiting_for"]}):
        why.append(f"Open groups wait for the uploads of {_listed(awaited_uploads)}.")
    ready = [name for name, site in able.items() if site["activity"] == "ready"]
    if training := [name for name, site in able.items() if site["activity"] == "training"]:
        why.append(f"Still training: {_listed(training)}.")
    elif len(ready) >= least and status["job"]["settings"]["groups"]["mode"] == "pods":
        why.append("No pod has all its members ready, on one roster.")
    elif len(ready) >= least:
        why.append(
            f"{_listed(ready)} are ready, but fewer than {least} have accepted the same roster. "
            "Each must give its newest invitation to `fedq site join`."
        )
    return why


def lines(found: Status) -> list[str]:
    said = [roster_line(found["roster"])] if "roster" in found else []
    if not (job := found["job"]):
        return said + list(found["why"])
    ended = "ended" if found["phase"] == "ending" else "stopped"
    state = found["phase"] if found["running"] else ended
    said.append(f"Job {job['id'][:16]} ({job['settings']['task']['kind']}): {state}")
    if found["target"]:
        progress = f"Version {found['version']}: {found['landed']} of {found['target']} updates"
        if found["running"] and found["version"]:
            progress += f", the last {spoken(found['since_landing_s'])} ago"
        said.append(progress)
    trains = not job["settings"]["task"]["kind"].startswith("gwas")
    said += [
        *found["why"],
        "",
        *_site_table(found["sites"], found["running"] and found["connected"], trains),
    ]
    for group in found["groups"]:
        said.append(
            f"{'Stalled' if group['stalled'] else 'Open'} group of {_listed(group['sites'])}: "
            f"{spoken(group['age_s'])} old, waits for {_listed(group['waiting_for'])}"
        )
    return said + dropped_line(found)


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def _site_table(sites: dict[str, Status], connected: bool, trains: bool) -> list[str]:
    """Unless the aggregator is `connected`, it cannot tell who is online."""

    def number(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    rows: list[tuple[str, ...]] = [("SITE", "LINK", "STATE", "SAMPLES", "LANDED", "STALENESS", "ε")]
    rows += [
        (
            name,
            "online" if site["online"] else "offline" if connected else "-",
            site["activity"] if site["state"] == "joined" else site["state"].replace("_", " "),
            number(site["samples"], "d"),
            number(site["landed"], "d"),
            number(site["staleness"], ".1f"),
            number(site["epsilon"], ".2f"),
        )
        for name, site in sites.items()
    ]
    rows = rows if trains else [row[:4] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
