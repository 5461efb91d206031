"""From a site's folder to its running service."""

from collections.abc import Coroutine
from typing import Any

from fedq.runtime.shell import MakeShell, Shell
from fedq_sites.approval import Gate
from fedq_sites.core.setup import SiteSetup
from fedq_sites.folder import SiteFolder, check_data
from fedq_sites.service import serve_site


def site_service(
    site: SiteFolder,
    *,
    url: str | None = None,
    one_job: bool = False,
    leaving: bool = False,
    make_shell: MakeShell = Shell,
) -> Coroutine[Any, Any, None]:
    """Reads the folder now, so a mistake in it is raised before anything connects."""
    settings, member, endpoint = site.settings(), site.membership(), site.endpoint(url)
    leaving = leaving or not settings.policy.take_part
    data, trainer = site.resolve(settings.data), None
    if not leaving:
        check_data(data)
    if settings.trainer and not leaving:
        from fedq.tasks.custom import load_trainer

        trainer = load_trainer(str(site.resolve(settings.trainer)))
    setup = SiteSetup(
        name=member.name,
        identity=site.identity,
        rosters=member.rosters,
        data=data,
        jobs_folder=site.folder / "jobs",
        policy=Gate(site, settings.policy),
        trainer=trainer,
        one_job=one_job,
        leaving=leaving,
    )
    return serve_site(setup, endpoint, site.folder, make_shell)
