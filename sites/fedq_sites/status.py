"""`fedq status SITE`."""

from pathlib import Path

from fedq.provisioning.check import expiry_warning
from fedq.provisioning.documents import fingerprint
from fedq.provisioning.status import Report, dropped_line, link_problems, read_status, spent
from fedq_sites.folder import Site

party = Site


def report(folder: Path) -> Report:
    site = Site(folder)
    policy, member, status = site.settings().policy, site.membership(), read_status(folder)
    roster = member.rosters[-1]
    if job := status.get("job"):
        job["epsilon"] = spent(job["charges"], policy.delta) if job["charges"] else None
    behind = (
        "There is a newer roster. Give the coordinator's newest invitation to `fedq site join`."
    )
    warnings = behind if status.get("roster_is_behind") else None, expiry_warning(site)
    return status | {
        "role": "site",
        "name": member.name,
        "job": job,
        "roster": {"revision": roster.revision, "fingerprint": fingerprint(roster.hash)},
        "epsilon": spent(status.get("charges", ()), policy.delta),
        "epsilon_limit": policy.epsilon,
        "why": [*_why(status, folder), *filter(None, warnings)],
    }


def _why(status: Report, folder: Path) -> list[str]:
    if not status["running"]:
        return [f"The site is not running. Start it with `fedq site run {folder}`."]
    if problems := link_problems(status):
        return problems
    job = status["job"]
    if job and job["why"] and job["state"] != "finished":
        return [("The job waits. " if job["state"] == "awaiting_approval" else "") + job["why"]]
    if not status["aggregator_online"]:
        return [
            "No aggregator answers: it runs no job now, or this site was removed. "
            f"`fedq check {folder}` tells which."
        ]
    if not job or job["state"] != "joined" or job["training"]:
        return []
    if job["open_groups"]:
        return ["Its update is in a group that waits for other sites."]
    return ["It waits for other sites. The coordinator's `fedq status` says which."]


def lines(found: Report) -> list[str]:
    link = "connected" if found.get("connected") else "running, with no connection"
    roster = found["roster"]
    said = [
        f"Site {found['name']}: {link if found['running'] else 'not running'}",
        f"Roster {roster['revision']}: {roster['fingerprint']}",
        f"Privacy budget: ε = {found['epsilon']:.2f} spent of {found['epsilon_limit']:g}",
    ]
    if job := found["job"]:
        state = "training" if job["training"] else job["state"].replace("_", " ")
        said.append(f"Job {job['id'][:16]} ({job['settings']['task']['kind']}): {state}")
        if job["offered"]:
            cost = f", ε = {job['epsilon']:.2f}" if job["epsilon"] else ""
            said.append(f"  {job['offered']} updates offered, {job['landed']} landed{cost}")
    return [*said, *dropped_line(found), *found["why"]]
