"""What an operator is shown before agreeing to a roster or a job.

The coordinator wrote a job's names, so they are quoted, with control characters escaped.
"""

import json
from pathlib import Path

from fedq.job import Job
from fedq.protocol.identity import Roster
from fedq.provisioning.documents import Invitation, fingerprint
from fedq.provisioning.party import Membership
from fedq_sites.policy import Policy, named_columns


def describe_invitation(invitation: Invitation, member: Membership | None) -> str:
    roster, before = invitation.roster, member.roster if member else None
    width = max(map(len, roster.sites))
    lines = [f"Broker: {invitation.broker.url}"]
    if member and member.broker != invitation.broker:
        lines[0] += f" (its settings have changed; it was at {member.broker.url})"
    lines.append(f"Roster {roster.revision}, {len(roster.sites)} sites:")
    for name in sorted({*roster.sites, *(before.sites if before else ())}):
        note = "this site" if name == invitation.name else _change(name, before, roster)
        lines.append(f"  {name:{width}}  {note}".rstrip())
    lines.append(f"This site's pod: {', '.join(roster.pod_of[invitation.name])}")
    if before and (pod := before.pod_of[invitation.name]) != roster.pod_of[invitation.name]:
        lines.append(
            f"  It was {', '.join(pod)}. Without DP, comparing the two pods' sums "
            "can reveal the sites that differ."
        )
    lines.append(f"Roster fingerprint: {fingerprint(roster.hash)}")
    return "\n".join(lines)


def _change(name: str, before: Roster | None, roster: Roster) -> str:
    if before is None or before.sites.get(name) == roster.sites.get(name):
        return ""
    if name not in roster.sites:
        return "REMOVED"
    return "NEW KEY" if name in before.sites else "NEW"


def describe_job(job_id: str, job: Job, data: Path, policy: Policy, member: Membership) -> str:
    if job.trains:
        does = f"trains a {job.kind} model, with about {job.training.updates} updates a site"
    else:
        does = f"runs a genome-wide association study ({job.kind})"
    sends, masks = {
        "custom": ("the trainer's initial model", "updates"),
        "gwas": ("the list of variants", "statistics"),
        "gwas-meta": ("the list of variants", "statistics"),
    }.get(job.kind, ("the names of columns and variants", "summaries of columns, and updates"))
    roster = member.roster
    partners = f"any of the {len(roster.sites)} sites on roster {roster.revision}"
    if job.in_pods:
        partners += f"; for updates, the pod {', '.join(roster.pod_of[member.name])}"
    privacy = f"ε = {job.privacy.epsilon:g} at δ = {job.privacy.delta:g}" if job.private else "none"
    rows = [
        ("Data:", str(data)),
        ("Reads:", _reads(job, policy)),
        ("In the clear:", f"the number of samples, and {sends}"),
        ("Masked:", f"{masks}, opened only in sums of {job.groups.min_size} or more sites"),
        ("Summed with:", partners),
        ("DP:", privacy),
        *((f"[{name}]", json.dumps(table)) for name, table in job.to_table().items()),
    ]
    return "\n".join([f"Job {job_id[:16]} {does}.", *(f"  {key:14}{text}" for key, text in rows)])


def _reads(job: Job, policy: Policy) -> str:
    task = job.task
    names = *named_columns(job), *getattr(task, "site_covariates", ()), getattr(task, "id", None)
    columns = ", ".join(repr(name) for name in names if name)
    if getattr(task, "features", ()) is None:
        columns += " and every other column" + (" on offer" if policy.columns is not None else "")
    return {
        "custom": "whatever this site's own trainer does",
        "gwas-meta": "this site's summary statistics",
        "gwas": f"the genotypes, and {columns}",
    }.get(job.kind, columns)
