"""Where a job stands, in plain data."""

from typing import Any

from fedq_aggregator.core.course import Course
from fedq_aggregator.core.federation import Federation, KnownSite
from fedq_aggregator.core.matching import Matching


def describe(federation: Federation, course: Course, *, connected: bool) -> dict[str, Any]:
    training = course.training
    clock = training.model.record.clock if training else 0.0
    groups = training.groups.open.values() if training else ()
    return {
        "role": "aggregator",
        "connected": connected,
        "job": {"id": federation.job_id.hex(), "settings": federation.job},
        "phase": course.phase,
        "cause": course.failure,
        "time_s": federation.elapsed_s,
        "version": training.model.record.version if training else 0,
        "clock": clock,
        "landed": training.model.record.updates if training else 0,
        "target": training.target if training else 0,
        "since_landing_s": federation.elapsed_s - training.model.record.landed_s
        if training
        else None,
        "sites": {name: _site(federation, site, clock) for name, site in federation.sites.items()},
        "groups": [
            {
                "sites": list(group.offers),
                "waiting_for": group.uploads.missing,
                "stalled": group.stalled,
                "age_s": federation.elapsed_s - group.record.ticket_s,
            }
            for group in groups
        ],
        "questions": [
            {"name": inquiry.question.name, "waiting_for": inquiry.waiting_for}
            for inquiry in course.inquiries
        ],
        "dropped": dict(federation.host.dropped),
    }


def _site(federation: Federation, site: KnownSite, clock: float) -> dict[str, Any]:
    base_clock: float | None
    if site.offer:
        activity, base_clock = "ready", site.offer.base_clock
    elif Matching.is_working(site):
        activity, base_clock = "training", site.order.head.clock if site.order else None
    else:
        activity, base_clock = "in a group" if site.groups else "idle", None
    return {
        "online": site.online,
        "state": site.record.state if site.status or site.profile else "absent",
        "activity": activity,
        "roster_is_behind": site.status is not None
        and site.status.roster_revision < federation.setup.roster.revision,
        "samples": site.profile.samples if site.profile else None,
        "landed": site.record.landed,
        "weight": site.record.weight,
        "staleness": None if base_clock is None else clock - base_clock,
        "charges": site.spent_on(federation.job_id),
        "received_bytes": site.link.received_bytes,
        "sent_bytes": site.link.sent_bytes,
    }
