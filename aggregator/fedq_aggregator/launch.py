"""From the coordinator's folder to a running job."""

from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from fedq.errors import FedqError
from fedq.job import Job
from fedq.provisioning.federation import FederationFolder
from fedq.provisioning.files import exclusively
from fedq.provisioning.supervise import supervise
from fedq.runtime.shell import MakeShell, Shell
from fedq_aggregator.core.setup import AggregatorSetup
from fedq_aggregator.service import serve_aggregator


def run_job(
    federation: FederationFolder, job: Job, out: Path, earlier_model: Path | None = None
) -> dict[str, Any] | None:
    """Blocks, following changes to the roster. Returns the summary, or None if it was stopped."""
    federation.require()
    busy = FedqError(
        f"Another job is running on {federation.folder}, which takes one at a time.",
        "Wait for it, or stop it: it can be resumed later.",
    )
    with exclusively(federation.folder, busy):
        federation.note_job(out)
        return supervise(
            federation,
            lambda: aggregator_service(federation, job, out, earlier_model=earlier_model),
        )


def aggregator_service(
    federation: FederationFolder,
    job: Job,
    out: Path,
    *,
    earlier_model: Path | None = None,
    url: str | None = None,
    wait_for_all: bool = False,
    journal: bool = False,
    make_shell: MakeShell = Shell,
) -> Coroutine[Any, Any, dict[str, Any]]:
    """Reads the folder now, so a mistake in it is raised before anything connects."""
    rosters, endpoint = federation.membership().rosters, federation.endpoint(url)
    if not rosters[-1].sites:
        raise FedqError(
            f"No site is enrolled in {federation.folder}.", "Give their cards to `fedq enroll`."
        )
    job.require_sites(len(rosters[-1].sites))
    if earlier_model and not job.trains:
        raise FedqError("A GWAS has no model to start from.", "Leave out --from.")
    setup = AggregatorSetup(
        identity=federation.identity,
        rosters=rosters,
        job=job,
        earlier_model=earlier_model.read_bytes() if earlier_model else None,
        wait_for_all=wait_for_all,
    )
    spending = federation.folder / "spending.json"
    return serve_aggregator(
        setup, endpoint, out, spending_file=spending, journal=journal, make_shell=make_shell
    )
