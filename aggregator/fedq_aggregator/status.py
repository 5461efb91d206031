"""`fedq status FED`, or of a job's own folder. When nothing is landing, it says why."""

from pathlib import Path

from fedq.provisioning.check import expiry_warning
from fedq.provisioning.documents import fingerprint
from fedq.provisioning.federation import Federation
from fedq.provisioning.files import read_document
from fedq.provisioning.status import (
    Report,
    dropped_line,
    duration,
    link_problems,
    listed,
    read_status,
    spent,
)
from fedq_aggregator.launch import NewestJob, newest_job_path

party = Federation
# Training that has landed a group this recently needs no explaining.
_QUIET_S = 5.0
_OUT_OF_THE_JOB = {
    "awaiting_approval": "Waiting for their operators to run `fedq site approve`: {}.",
    "failed": "Refused the job by policy, or failed; `fedq status` there says why: {}.",
    "left": "Left the job: {}.",
    "spent": "Have spent the job's privacy budget: {}.",
    "opening": "Still opening their data: {}.",
}


def report(folder: Path) -> Report:
    federation = Federation(folder)
    if not federation.exists:
        return _job_report(folder)
    pointer = newest_job_path(federation)
    out = Path(read_document(pointer, NewestJob, "a job's place").out) if pointer.exists() else None
    found, roster = _job_report(out), federation.membership().rosters[-1]
    found["roster"] = {
        "revision": roster.revision,
        "fingerprint": fingerprint(roster.hash),
        "sites": list(roster.sites),
    }
    found["why"] += filter(None, [expiry_warning(federation)])
    return found


def _job_report(out: Path | None) -> Report:
    status = read_status(out) if out else {"running": False}
    status = {"role": "aggregator", "job": None, "version": 0, "sites": {}, **status}
    for site in status["sites"].values():
        delta = status["job"]["settings"]["privacy"]["delta"]
        site["epsilon"] = spent(site["charges"], delta) if site["charges"] else None
        site["online"] &= status["running"] and status["connected"]
    return status | {"out": str(out) if out else None, "why": explain(status)}


def explain(status: Report) -> list[str]:
    if status.get("cause"):
        return [f"The job failed. {status['cause']}"]
    if not status["running"]:
        unfinished = status["job"] and status["phase"] != "ending"
        return [
            "The job is stopped. The command that began it resumes it."
            if unfinished
            else "No job is running. Start one with `fedq aggregator run`."
        ]
    why = link_problems(status)
    landing = status["version"] and status["since_landing_s"] < _QUIET_S
    if not status["connected"] or status["phase"] == "ending":
        return why
    why += _missing_sites(status["sites"])
    return why if landing else why + _what_is_awaited(status)


def _missing_sites(sites: dict[str, Report]) -> list[str]:
    offline = [name for name, site in sites.items() if not site["online"]]
    why = [f"Offline: {listed(offline)}. `fedq check` there finds the cause."] if offline else []
    for state, sentence in _OUT_OF_THE_JOB.items():
        if names := [n for n, site in sites.items() if site["online"] and site["state"] == state]:
            why.append(sentence.format(listed(names)))
    if behind := [name for name, site in sites.items() if site["roster_is_behind"]]:
        why.append(f"Have yet to accept the newest roster: {listed(behind)}.")
    return why


def _what_is_awaited(status: Report) -> list[str]:
    least = status["job"]["settings"]["groups"]["min_size"]
    able = {n: s for n, s in status["sites"].items() if s["online"] and s["state"] == "joined"}
    why = []
    if len(able) < least:
        why.append(f"A group needs {least} sites, and {len(able)} can take part now.")
    elif status["phase"] == "joining":
        why.append("The job has enough sites, and gives the others time to join.")
    for question in status["questions"]:
        awaited = listed(question["waiting_for"]) or "the sites to agree on a roster"
        why.append(f"The step `{question['name']}` waits for {awaited}.")
    if awaited_uploads := sorted({n for group in status["groups"] for n in group["waiting_for"]}):
        why.append(f"Open groups wait for the uploads of {listed(awaited_uploads)}.")
    ready = [name for name, site in able.items() if site["activity"] == "ready"]
    if training := [name for name, site in able.items() if site["activity"] == "training"]:
        why.append(f"Still training: {listed(training)}.")
    elif len(ready) >= least and status["job"]["settings"]["groups"]["mode"] == "pods":
        why.append("No pod has all its members ready, on one roster.")
    elif len(ready) >= least:
        why.append(
            f"{listed(ready)} are ready, but fewer than {least} have accepted the same roster. "
            "Each must give its newest invitation to `fedq site join`."
        )
    return why


def lines(found: Report) -> list[str]:
    said = []
    if roster := found.get("roster"):
        count = len(roster["sites"])
        said.append(f"Roster {roster['revision']}, {count} sites: {roster['fingerprint']}")
    if not (job := found["job"]):
        return said + list(found["why"])
    ended = "ended" if found["phase"] == "ending" else "stopped"
    state = found["phase"] if found["running"] else ended
    said.append(f"Job {job['id'][:16]} ({job['settings']['task']['kind']}): {state}")
    if found["target"]:
        progress = f"Version {found['version']}: {found['landed']} of {found['target']} updates"
        if found["running"] and found["version"]:
            progress += f", the last {duration(found['since_landing_s'])} ago"
        said.append(progress)
    said += [
        *found["why"],
        "",
        *_site_table(found["sites"], found["running"] and found["connected"]),
    ]
    for group in found["groups"]:
        said.append(
            f"{'Stalled' if group['stalled'] else 'Open'} group of {listed(group['sites'])}: "
            f"{duration(group['age_s'])} old, waits for {listed(group['waiting_for'])}"
        )
    return said + dropped_line(found)


def _site_table(sites: dict[str, Report], connected: bool) -> list[str]:
    """Unless the aggregator is `connected`, it cannot tell who is online."""

    def number(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    rows = [("SITE", "LINK", "STATE", "SAMPLES", "LANDED", "STALENESS", "ε")]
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
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
