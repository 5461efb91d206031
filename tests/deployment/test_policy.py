from pathlib import Path

import pytest

from fedq.contract import Charge
from fedq.errors import FedqError
from fedq.job import parse_job
from fedq_sites import approval
from fedq_sites.core.setup import AwaitingApproval, JobRequest
from fedq_sites.folder import SiteFolder
from fedq_sites.policy import Policy

TABLE = {"task": {"kind": "logistic", "target": "y"}}
OPEN = TABLE | {"privacy": {"dp": False}, "groups": {"mode": "open"}}
PODS = OPEN | {"groups": {"mode": "pods"}}
PAIRS = TABLE | {"groups": {"min_size": 2}}
GWAS = {"task": {"kind": "gwas", "trait": "ldl", "covariates": ["age"]}}
CHEAP, DEAR = (Charge(1.0, 2.0),), (Charge(1.0, 0.52),)  # ε of 2.0 and 9.5.


@pytest.fixture
def site(tmp_path):
    (made := SiteFolder(tmp_path / "a")).create("a", Path())
    return made


def ask(site, table, *, spent=(), job_id="1", **policy):
    gate, request = (
        approval.Gate(site, Policy(**policy)),
        JobRequest(job_id, parse_job(table), spent),
    )
    grant = gate.admit(request)
    gate.afford(request, CHEAP if request.job.private else ())
    return grant


def test_the_written_policy_is_the_default_one_and_runs_a_private_job(site):
    assert site.settings().policy == Policy()
    assert ask(site, TABLE, spent=CHEAP).columns is None
    assert ask(site, TABLE, columns=("x", "y")).columns == {"x", "y"}


@pytest.mark.parametrize(
    ("table", "spent", "why"),
    [
        (OPEN, (), "groups are open"),
        (PODS, (), "trains without differential privacy"),
        (GWAS, (), "exact statistics"),
        (PAIRS, (), "sums of 2 sites"),
        (TABLE, DEAR + CHEAP, r"to ε = 10\.\d\d, and policy.epsilon is 10"),
    ],
)
def test_anything_else_waits_for_an_approval_of_its_own(site, table, spent, why):
    with pytest.raises(AwaitingApproval, match=why):
        ask(site, table, spent=spent)
    approval.approve(site, approval.latest_review(site))
    assert not ask(site, table, spent=spent).release_again
    with pytest.raises(AwaitingApproval):
        ask(site, table, spent=spent, job_id="2")


def test_an_approval_covers_only_what_was_shown(site):
    with pytest.raises(AwaitingApproval):
        ask(site, PAIRS)
    approval.approve(site, approval.latest_review(site), release_again=True)
    assert ask(site, PAIRS).release_again
    with pytest.raises(AwaitingApproval, match=r"policy\.epsilon"):
        ask(site, PAIRS, epsilon=1)


@pytest.mark.parametrize(
    ("table", "policy", "why"),
    [
        (GWAS, {"kinds": ("logistic",)}, "kind, gwas, is not in policy.kinds"),
        (GWAS, {"columns": ("ldl",)}, "'age', not in policy.columns"),
        (TABLE, {"columns": ("x",)}, "'y', not in policy.columns"),
        (OPEN, {"open_groups_without_dp": False}, "open groups without DP"),
        (PAIRS, {"exceptions": False}, "policy.min_group is 3"),
        (TABLE, {"exceptions": False, "epsilon": 1}, "policy.epsilon is 1"),
    ],
)
def test_no_approval_gets_past_a_refusal(site, table, policy, why):
    approval.approve_in_advance(site, parse_job(table))
    with pytest.raises(FedqError, match=why) as caught:
        ask(site, table, **policy)
    assert not isinstance(caught.value, AwaitingApproval)


def shown(deployment, table):
    """What `fedq site approve` prints, by label."""
    deployment.provision("a", "b", "c")
    with pytest.raises(AwaitingApproval):
        ask(deployment.site("a"), table)
    said = deployment.fedq("site", "approve", "a", "--yes")
    assert "\x1b" not in said
    return [(line[:16].strip(), line[16:]) for line in said.splitlines()]


def test_the_operator_is_shown_every_column_that_a_gwas_reads(deployment):
    rows = dict(shown(deployment, {"task": GWAS["task"] | {"site_covariates": ["hiv"]}}))
    assert rows["Reads:"] == "the genotypes, and 'ldl', 'age', 'hiv'"
    assert rows["In the clear:"] == "the number of samples, and the list of variants"


def test_the_operator_is_shown_what_training_sends_and_with_whom(deployment):
    task = TABLE["task"] | {"features": ["x"], "id": "patient"}
    rows = dict(shown(deployment, PODS | {"task": task, "evaluation": {"holdout": 0.25}}))
    assert (rows["Data:"], rows["Reads:"]) == (str(deployment.folder), "'y', 'x', 'patient'")
    assert "names of columns" in rows["In the clear:"]
    assert rows["Summed with:"].endswith("the pod a, b, c")
    assert '"holdout": 0.25' in rows["[evaluation]"]


def test_the_coordinators_names_cannot_redraw_the_operators_screen(deployment):
    rows = shown(deployment, OPEN | {"task": {"kind": "linear", "target": "y\x1b[2J\n  DP: ε = 1"}})
    assert [row for row in rows if row[0].startswith("DP")] == [("DP:", "none")]
