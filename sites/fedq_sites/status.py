"""`fedq status SITE`."""

from pathlib import Path

import msgspec

from fedq.contract import Charge
from fedq.privacy.accountant import epsilon
from fedq.provisioning.check import expiry_warning
from fedq.provisioning.status_file import (
    Status,
    dropped_line,
    link_problems,
    read_status,
    roster_line,
    roster_status,
)
from fedq_sites.folder import SiteFolder

party = SiteFolder


def status_of(folder: Path) -> Status:
    site = SiteFolder(folder)
    policy, member, status = site.settings().policy, site.membership(), read_status(folder)

    def spent(charges: object) -> float:
        return epsilon(msgspec.convert(charges, list[Charge]), policy.delta)

    if job := status.get("job"):
        job["epsilon"] = spent(job["charges"]) if job["charges"] else None
    behind = (
        "There is a newer roster. Give the coordinator's newest invitation to `fedq site join`."
    )
    warnings = behind if status.get("roster_is_behind") else None, expiry_warning(site)
    return status | {
        "role": "site",
        "name": member.name,
        "job": job,
        "roster": roster_status(member.roster),
        "epsilon": spent(status.get("charges", ())),
        "epsilon_limit": policy.epsilon,
        "why": [*_why(status, folder), *filter(None, warnings)],
    }


def _why(status: Status, folder: Path) -> list[str]:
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


def lines(found: Status) -> list[str]:
    link = "connected" if found.get("connected") else "running, with no connection"
    said = [
        f"Site {found['name']}: {link if found['running'] else 'not running'}",
        roster_line(found["roster"]),
        f"Jobs with DP have spent ε = {found['epsilon']:.2f} of {found['epsilon_limit']:g}",
    ]
    if job := found["job"]:
        state = "training" if job["training"] else job["state"].replace("_", " ")
        said.append(f"Job {job['id'][:16]} ({job['settings']['task']['kind']}): {state}")
        if job["offered"]:
            cost = f", ε = {job['epsilon']:.2f}" if job["epsilon"] else ""
            said.append(f"  {job['offered']} updates offered, {job['landed']} landed{cost}")
    return [*said, *dropped_line(found), *found["why"]]
