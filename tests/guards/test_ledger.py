"""A site's privacy ledger, and its policy, against an aggregator that asks for too much."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from fedq.protocol.messages import Spending, Verdict
from fedq_sites.approval import Gate, approve, latest_review
from fedq_sites.policy import Policy
from guards.liar import Liar
from guards.world import World, identity, job_of

# The toy task's plan for this job costs ε = 1.40; after another such job's updates, 2.00.
PRIVATE = job_of(dp=True)


def steps_spent(world, name="a"):
    return sum(charge.steps for charge in world[name].view()["charges"])


def spend_all(liar):
    return [liar.train("a")[0] for _ in range(PRIVATE.training.updates)]


def gated(tmp_path, job, **policy):
    """Site a under the real policy."""
    paths = "approvals_path", "review_path", "settings_path", "folder"
    folder = SimpleNamespace(**{path: tmp_path / path for path in paths})
    return Liar(tmp_path, job, "a", policy=Gate(folder, Policy(**policy))), folder


def assert_nothing_left(liar, why):
    assert liar.train("a") == [None]
    status = liar.status("a")
    assert (status.profile, status.answers) == (None, {})
    assert why in liar["a"].view()["job"]["why"]


@pytest.fixture
def liar(tmp_path):
    return Liar(tmp_path, PRIVATE, "abc")


def test_an_update_is_paid_for_on_disk_by_the_time_that_it_is_offered(liar):
    liar.run = lambda seconds: liar.clock.run(
        liar.clock.now + seconds, lambda: liar.status("a").offer
    )
    assert all(liar.train("a"))
    del liar.run
    liar.restart("a")
    assert steps_spent(liar) == 1


def test_updates_that_never_land_are_charged_and_a_spent_site_stops(liar):
    for _ in range(3):
        ticket = liar.ticket(liar.train("abc"))
        assert liar.collect("a", ticket)
        liar.say("a", tickets=(), verdicts=(Verdict(ticket.id),))
    assert liar.train("a") == [None]
    assert (liar.status("a").state, steps_spent(liar)) == ("spent", 3)


def test_a_restart_gives_no_fresh_budget(liar):
    last = spend_all(liar)[-1]
    liar.restart("a")
    assert liar.train("a") in ([last], [None])
    assert (liar.status("a").state, liar.status("a").sequence) == ("spent", 3)


def test_an_older_or_forged_ledger_changes_nothing(liar):
    liar.train("a")
    older = liar.status("a").spending
    liar.train("a")
    jobs = {
        job: (replace(charges[0], steps=99),) for job, charges in older.read(Spending).jobs.items()
    }
    for ledger in older, replace(older.read(Spending), jobs=jobs).signed_by(identity("b")):
        liar.say("a", spending=ledger)
        assert steps_spent(liar) == 2


@pytest.mark.parametrize("wiped", [False, True])
def test_a_restored_backup_is_charged_for_the_gap(tmp_path, wiped):
    world = World(tmp_path, job_of(dp=True, updates=6), "abc")
    world.run(60, lambda: steps_spent(world) == 2)
    backup = {} if wiped else world.backup("a")
    world.run(60, lambda: world.aggregator.view()["version"] == 4)
    world.restart("a", backup)
    assert world.run_to_end().error is None
    offers = [line for line in world.log("a", "audit") if line["left"] == "offer"]
    assert len(offers) == steps_spent(world) == 7


def test_a_restored_backup_drops_an_update_that_it_may_have_spent(liar):
    a, b, c = liar.train("abc")
    backup = liar.backup("a")
    assert liar.collect("a", liar.ticket([a, b, c]))
    liar.train("a")
    liar.say("a", sequence=2)
    liar.restart("a", backup)
    assert liar.collect("a", liar.ticket([a, *liar.train("bc")])) == {}


def test_the_ledger_outlives_jobs_and_restarts(tmp_path):
    liar, _ = gated(tmp_path, PRIVATE, epsilon=1.8)
    assert all(spend_all(liar))
    liar.restart("a")
    liar.begin(PRIVATE, b"2")
    assert_nothing_left(liar, "ε = 2.00")


def test_two_jobs_in_turn_cannot_each_spend_the_whole_budget(tmp_path):
    liar, _ = gated(tmp_path, PRIVATE, epsilon=1.8)
    liar.begin(PRIVATE, b"2")
    assert all(spend_all(liar))
    liar.begin(PRIVATE, b"1")
    assert_nothing_left(liar, "fedq site approve")


WEAKER = {
    "no dp": job_of(mode="pods"),
    "open groups without dp": job_of(),
    "groups of two": job_of(dp=True, min_size=2),
    "beyond the budget": job_of(dp=True, updates=500),
}


@pytest.mark.parametrize("job", WEAKER.values(), ids=WEAKER)
def test_a_job_with_weaker_privacy_waits_for_the_operator(tmp_path, job):
    liar, _ = gated(tmp_path, job)
    assert_nothing_left(liar, "fedq site approve")


@pytest.mark.parametrize("job", [*WEAKER.values()][1:], ids=[*WEAKER][1:])
def test_a_strict_policy_refuses_it(tmp_path, job):
    liar, _ = gated(tmp_path, job, exceptions=False, open_groups_without_dp=False)
    assert_nothing_left(liar, "outside this site's policy")


def test_a_site_that_waits_for_its_operator_has_not_failed(tmp_path):
    liar, _ = gated(tmp_path, job_of(mode="pods"))
    assert liar.status("a").state == "awaiting_approval"


def test_an_approval_does_not_pass_to_a_weaker_job(tmp_path):
    liar, folder = gated(tmp_path, job_of(mode="pods"))
    approve(folder, latest_review(folder))
    liar = Liar(tmp_path, liar.job, "a", policy=Gate(folder, Policy()))
    assert all(liar.train("a"))
    liar.begin(job_of(mode="pods", min_size=2))
    assert_nothing_left(liar, "fedq site approve")


def test_a_job_that_the_aggregator_did_not_sign(tmp_path):
    liar = Liar(tmp_path, PRIVATE, "a", begin=False)
    liar.begin(PRIVATE, signer="b")
    assert liar["a"].participation is None
    assert "bad_signature" in liar.refusals("a")
