"""`fedq site`: what a site's operator runs."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

site_app = typer.Typer(no_args_is_help=True)
app = typer.Typer()
app.add_typer(
    site_app,
    name="site",
    help="Set up and run a site.\n\nExample: fedq site init north --name north --data north.csv",
)

Folder = Annotated[Path, typer.Argument(metavar="SITE", help="The site's folder.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Agree without being asked.")]


@site_app.command()
def init(
    folder: Folder,
    name: Annotated[str, typer.Option(help="How the other parties know this site.")],
    data: Annotated[Path, typer.Option(metavar="PATH", help="Its table, or its GWAS files.")],
    trainer: Annotated[
        str | None, typer.Option(metavar="FILE.py:NAME", help="Its model for `custom` jobs.")
    ] = None,
) -> None:
    """Make a site's keys, its policy and its public card.

    Example: fedq site init north --name north --data north.csv
    """
    from fedq.provisioning.systemd import write_site_unit
    from fedq_sites.folder import SiteFolder

    site = SiteFolder(folder)
    card = site.create(name, data, trainer)
    write_site_unit(site.folder, name)
    print(f"Set up {name}. Its policy is in {folder / site.SETTINGS_NAME}.")
    print(f"Send {folder / site.card_path.name} to the coordinator. It holds no secret.")
    print(f"Card fingerprint: {card.fingerprint}")


@site_app.command()
def join(
    folder: Folder,
    invitation: Annotated[
        Path, typer.Argument(metavar="INVITATION", help="This site's file from the coordinator.")
    ],
    yes: Yes = False,
    expected: Annotated[
        str | None,
        typer.Option("--fingerprint", help="Agree if, and only if, the roster has this one."),
    ] = None,
) -> None:
    """Accept an invitation: a roster, or a renewed certificate.

    Example: fedq site join north north.json
    """
    from fedq.errors import FedqError
    from fedq.provisioning.documents import fingerprint, read_invitation
    from fedq_sites.folder import SiteFolder

    invited = read_invitation(invitation)
    found = fingerprint(invited.roster.hash)
    if expected is not None and "".join(expected.lower().split()) != found.replace(" ", ""):
        raise FedqError(
            f"The roster's fingerprint is {found}, which is not the one given.",
            "Do not join. Ask the coordinator which roster is current.",
        )

    def consents(changes: str) -> bool:
        print(changes)
        question = "Do the coordinator and the other sites, by phone, have this fingerprint?"
        return yes or expected is not None or _agrees(question)

    SiteFolder(folder).join(invited, consents)
    print(f"{invited.name} is on roster {invited.roster.revision}.")


@site_app.command()
def run(
    folder: Folder,
    json_logs: Annotated[bool, typer.Option("--json-logs", help="Log JSON lines.")] = False,
) -> None:
    """Take part in every job that the policy allows, until stopped.

    Example: fedq site run north
    """
    from fedq.logs import configure_logs
    from fedq.provisioning.supervise import supervise
    from fedq_sites.folder import SiteFolder
    from fedq_sites.launch import site_service

    configure_logs(json=json_logs)
    site = SiteFolder(folder)
    supervise(site, lambda: site_service(site), site.approvals_path)


@site_app.command()
def approve(
    folder: Folder,
    yes: Yes = False,
    wait: Annotated[
        bool, typer.Option("--wait", help="If no job is waiting, wait for one.")
    ] = False,
    release_again: Annotated[
        bool,
        typer.Option(
            "--release-again",
            help="Also let this job repeat an earlier sum with other sites or changed data.",
        ),
    ] = False,
) -> None:
    """Show the waiting job in plain words, and ask for approval.

    Example: fedq site approve north
    """
    from fedq.errors import FedqError
    from fedq_sites import approval
    from fedq_sites.folder import SiteFolder
    from fedq_sites.plain_words import describe_job

    site = SiteFolder(folder)
    settings, review = site.settings(), approval.latest_review(site)
    while wait and not (review and review.unapproved and not review.refusals):
        time.sleep(0.2)
        review = approval.latest_review(site)
    if review and review.refusals:
        raise approval.refusal(site, review)
    if review is None or not (review.unapproved or release_again):
        raise FedqError(
            "No job is waiting for approval.",
            f"`fedq status {folder}` shows whether the site is running and has heard of one.",
        )
    data = site.resolve(settings.data)
    print(describe_job(review.id, review.job, data, settings.policy, site.membership()))
    if review.unapproved:
        print("It waits because:", *review.unapproved.values(), sep="\n  - ")
    if release_again:
        print(
            "With --release-again, this job may sum what an earlier one did, with other sites or\n"
            "from changed data. Subtracting the two results reveals what differs: the statistics\n"
            "of a site that was added, or the genotypes of a person whose record was corrected."
        )
    if not (yes or _agrees("Take part in this job?")):
        raise FedqError("The job was not approved. It goes on waiting, and nothing is sent.")
    approval.approve(site, review, release_again=release_again)
    print("Approved, for this run of the job only.")


def _agrees(question: str) -> bool:
    sys.stdout.flush()
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    if not (answer := sys.stdin.readline()):
        print(file=sys.stderr)  # Nobody pressed Enter.
    return answer.strip().lower() in ("y", "yes")
