import runpy
from pathlib import Path

import pytest

from fedq.job import parse_job
from fedq.kinds import open_participant
from support.plain import PlainFederation


@pytest.fixture(scope="session")
def examples():
    return Path(__file__).parents[2] / "sites" / "examples"


@pytest.fixture(scope="session")
def digits(examples, library, tmp_path_factory):
    library("sklearn")
    folder = tmp_path_factory.mktemp("digits")
    runpy.run_path(str(examples / "split_digits.py"))["split"](folder)
    return folder


@pytest.fixture
def job():
    def build(epsilon=None, **training):
        privacy = {"epsilon": epsilon} if epsilon else {"dp": False}
        tables = {
            "privacy": privacy,
            "groups": {"mode": "open"},
            "training": {"updates": 10} | training,
        }
        return parse_job({"task": {"kind": "custom"}, **tables})

    return build


@pytest.fixture
def site(job, tmp_path):
    """Opens a site around a trainer: `site(trainer, epsilon=3)`."""

    def open_site(trainer, name="a", **settings):
        context = PlainFederation(tmp_path).context
        return open_participant(context(job(**settings), name, Path(), trainer=lambda _: trainer))

    return open_site
