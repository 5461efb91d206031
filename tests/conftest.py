import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def _unavailable(reason):
    """CI installs everything, so there a skip would hide a broken set-up."""
    (pytest.fail if os.environ.get("FEDQ_TEST_NO_SKIPS") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def real_data():
    if "FEDQ_TEST_DATA" not in os.environ:
        _unavailable("FEDQ_TEST_DATA does not name the folder of public data sets")
    return Path(os.environ["FEDQ_TEST_DATA"])


@pytest.fixture(scope="session")
def program():
    """Finds a program, or skips the test: `program("plink2")`."""

    def find(name):
        found = shutil.which(name) or shutil.which(name, path="/usr/sbin")
        return found or _unavailable(f"{name} is not installed")

    return find


@pytest.fixture(scope="session")
def mosquitto(program):
    return program("mosquitto")


@pytest.fixture(scope="session")
def library():
    """Imports an optional library, or skips the test: `library("torch")`."""
    return __import__ if os.environ.get("FEDQ_TEST_NO_SKIPS") else pytest.importorskip
