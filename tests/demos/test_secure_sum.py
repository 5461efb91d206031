import os
import re

import numpy as np
import pytest

from support.command import fedq

VALUES, SHARES = np.array([0.42, 0.55, 0.30]), np.array([0.5, 0.3, 0.2])


@pytest.fixture(scope="module", params=["mosquitto", "embedded"])
def parts(request):
    """The demo's four numbered parts."""
    if request.param == "mosquitto":
        request.getfixturevalue("mosquitto")
    shown = fedq("demo", "secure-sum", env={**os.environ, "FEDQ_BROKER": request.param}).stdout
    return re.split(r"^\d\. ", shown, flags=re.M)[1:]


def rows(part):
    _, *lines = (line for line in part.splitlines() if line.startswith("  "))
    return [re.split(r"  +", line.strip()) for line in lines]


def test_the_broker_sees_noise(parts):
    assert [row[0].rpartition("/")[2] for row in rows(parts[0])] == ["a", "b", "c"]
    assert float(re.search(r"(\d\.\d+)\sbits", parts[0])[1]) > 7.95


def test_no_upload_reads_as_its_value(parts):
    """Each is a random number, so one of them may come close."""
    assert (abs([float(row[1]) for row in rows(parts[1])] - VALUES) > 2e-4).sum() >= 2


def test_the_uploads_are_the_values_under_masks_that_cancel(parts):
    words = np.array([[int(cell.replace(",", "")) for cell in row[1:]] for row in rows(parts[2])])
    sites, total = words[:3], words[3]
    assert sites[:, 0] / total[0] == pytest.approx(VALUES * SHARES / 0.435, abs=1e-6)
    assert np.count_nonzero(sites[:, 1:4]) == 6
    assert not ((sites.sum(axis=0) - total) % 2**32).any()
    assert total.tolist() == [total[0], 0, 0, 0, total[0]]


def test_only_the_whole_sum_opens_and_the_late_upload_completes_it(parts):
    found = rows(parts[3])
    assert [row[1] for row in found] == ["fail", "fail", "pass"] and found[2][2] == "0.435000"
    said = " ".join(parts[3].split())
    assert "stayed at version 0" in said and "the model is now 0.435000" in said
