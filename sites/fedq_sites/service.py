"""A live site."""

import os
from pathlib import Path

from fedq.protocol.node import Host
from fedq.runtime.endpoint import Endpoint
from fedq.runtime.shell import MakeShell, Outputs, Shell, now_s
from fedq.runtime.store import Store
from fedq_sites.core.setup import SiteSetup
from fedq_sites.core.site import Site


async def serve_site(
    setup: SiteSetup, endpoint: Endpoint, folder: Path, make_shell: MakeShell = Shell
) -> None:
    """Take part in jobs until cancelled, or until `setup.one_job` is over.

    `folder` gets state/, audit.jsonl and status.json. If that one job fails here, the cause is
    raised: a `JoinError` if the site never got as far as training.
    """
    with Store(folder / "state") as store:
        site = Site(setup, Host(store, os.urandom, now_s()), endpoint.chunk_bytes)
        outputs, federation = Outputs(folder, ("audit",)), setup.roster.federation
        await make_shell(site, store, outputs, endpoint, federation, setup.name).run()
    if site.ending and site.ending.error:
        raise site.ending.error
