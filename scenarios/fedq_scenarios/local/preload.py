"""What the nursery imports once, so that no child has to."""

from typing import TYPE_CHECKING

from fedq_scenarios.local.nursery import Nursery

if TYPE_CHECKING:
    from fedq.job import Job


def start_nursery(sites: int) -> Nursery:
    """Call it early: its imports then overlap the caller's."""
    return Nursery("fedq_scenarios.local.child", workers=sites)


def modules_for(job: "Job") -> list[str]:
    modules = ["fedq.tasks.custom"] if job.kind == "custom" else []
    if job.private:
        modules.append("fedq.privacy.prv")
    return modules
