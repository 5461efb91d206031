"""A lying aggregator asks for one-off sums."""

from dataclasses import replace as changed

import numpy as np
import pytest
from msgspec.structs import replace

from fedq.protocol.messages import Asked, Parcel, stream_name
from fedq.protocol.node import Host
from fedq_scenarios.simulator.simulation import AdmitAll
from fedq_sites.core.setup import Grant
from guards.liar import SUM_FRAME, Liar, added, looks_uniform
from guards.toy import QUESTION, counts_of
from guards.world import World, job_of


@pytest.fixture
def liar(tmp_path):
    return Liar(tmp_path, job_of())


@pytest.fixture
def private(tmp_path):
    return Liar(tmp_path, job_of(dp=True))


def assert_opens(liar, names, *question, **more):
    total = liar.open_sum(names, liar.ask(names, *question, **more))
    assert total is not None
    assert total[0] == sum(counts_of(name)[0] for name in names)


def assert_declined(liar, names, reason, *question, **more):
    assert liar.collect_sum("a", liar.ask(names, *question, **more)) == {}
    assert liar.answer("a").declined == reason


def test_every_upload_together_is_noise_until_the_last_release(liar):
    total = added(SUM_FRAME, liar.collect_sum("abc", liar.ask("abc")).values())
    assert all(liar.answer(name).self_mask is None for name in "abc")
    for name in "abc":
        assert looks_uniform(total.content)
        total.remove(liar.release(name))
    assert np.array_equal(total.open(3)[0], sum(map(counts_of, "abc")))


def test_a_released_upload_is_still_noise_alone(liar):
    alone = added(SUM_FRAME, liar.collect_sum("a", liar.ask("abc")).values())
    (mask,) = liar.release("a")
    alone.remove([mask])
    assert looks_uniform(alone.content)


def test_no_release_before_a_ticket(liar):
    assert all(liar.ask("abc"))
    assert liar.release("abc") == []


def test_too_small_a_sum(liar):
    assert_declined(liar, "ab", "too_few_sites")


def test_members_that_were_asked_different_questions(liar):
    offers = liar.ask("bc", payload=b"0") + liar.ask("a")
    assert liar.collect_sum("a", offers) == {}
    assert liar.answer("a").declined == "other_subject"


def test_a_question_swapped_during_its_download(liar):
    """b and c count nothing, yet sign for the question that a answers."""
    liar.say("bc", questions=(Asked(b"q", "exact", Parcel.of(b"0")),))
    liar.say("bc", questions=(Asked(b"q", "exact", Parcel.of(b"all")),))
    liar.provide("bc", stream_name("question", b"q"), b"0")
    liar.say("bc")
    offers = liar.ask("a") + [liar.answer(name).offer for name in "bc"]
    total = liar.open_sum("abc", offers) if all(offers) else None
    assert not np.array_equal(total, counts_of("a"))


def test_other_members_than_the_task_named(liar):
    assert_declined(liar, "abd", "other_members", "named")


@pytest.mark.parametrize("restart", [False, True])
def test_forming_again_destroys_the_old_self_mask(liar, restart):
    first = liar.collect_sum("abcd", liar.ask("abcd"))
    old = liar.asked
    assert_opens(liar, "abc", attempt=1)
    masks = [liar.answer(name).self_mask for name in "abc"]
    if restart:
        liar.restart("a")
    liar.asked = old
    last = liar.release("abcd")
    assert len(last) == 1  # Only d, which released nothing else.
    total = added(SUM_FRAME, first.values())
    total.remove(masks + last)
    assert looks_uniform(total.content)


@pytest.mark.parametrize("restart", [False, True])
def test_forming_again_after_a_release(liar, restart):
    assert_opens(liar, "abcd")
    if restart:
        liar.restart("a")
    assert_declined(liar, "abc", "already_released_to_other_sites", attempt=1)


def test_the_same_input_to_another_set_in_a_later_job(liar):
    assert_opens(liar, "abcd")
    liar.begin(job_of(), b"2")
    liar.restart("a")
    assert_declined(liar, "abc", "already_released_to_other_sites")


def test_the_same_input_to_the_same_set_in_a_later_job(liar):
    assert_opens(liar, "abc")
    liar.begin(job_of(), b"2")
    assert_opens(liar, "abc")


class Overriding(AdmitAll):
    def admit(self, request):
        return Grant(release_again=True)


def set_policy(liar, names, policy):
    for name in names:
        liar.setups[name] = changed(liar.setups[name], policy=policy)
        liar.restart(name)


def test_an_operator_may_release_again(liar):
    assert_opens(liar, "abcd")
    set_policy(liar, "abc", Overriding())
    assert_opens(liar, "abc", attempt=1)


def test_a_restore_that_lost_a_release_needs_the_operator_once(liar):
    backup = liar.backup("a")
    assert_opens(liar, "abcd")
    ledger = liar.status("a").spending
    liar.restart("a", backup)
    liar.begin(job_of(), b"2", spending=ledger)
    liar.restart("a")
    assert_declined(liar, "abc", "restored_backup_may_have_released_to_other_sites")
    set_policy(liar, "a", Overriding())
    assert_opens(liar, "abcd", id=b"r")
    set_policy(liar, "a", AdmitAll())
    liar.begin(job_of(), b"3", spending=ledger)
    assert_opens(liar, "abcd")


def test_a_site_that_holds_back_a_sum_tells_its_operator_the_remedy(liar, monkeypatch):
    assert_opens(liar, "abcd")
    logged = []
    monkeypatch.setattr(Host, "log", lambda *_, **fields: logged.append(fields))
    assert_declined(liar, "abc", "already_released_to_other_sites", id=b"r")
    assert "--release-again" in str(logged)


def test_an_honest_aggregator_tells_a_restored_site_of_its_releases(tmp_path):
    world = World(tmp_path, job_of(), "abc")
    world.run(60, lambda: world.aggregator.view()["version"])
    assert not world["a"].ledger.has_forgotten_releases(apart_from="")
    world.restart("a", {})
    assert world.run_to_end().error is None
    assert world["a"].ledger.has_forgotten_releases(apart_from="")


@pytest.mark.parametrize(
    ("question", "payload", "reason"),
    [
        ("exact", b"all", "already_released_to_other_sites"),
        ("once", b"1000", "overtaken_by_another_release"),
    ],
)
def test_two_sets_that_are_ticketed_before_either_release(liar, question, payload, reason):
    offers = liar.ask("abcd", question)
    first = replace(liar.asked, ticket=liar.ticket(offers, head=None))
    offers = liar.ask("abc", question, payload, id=b"r", beside=[first])
    second = replace(liar.asked, ticket=liar.ticket(offers, head=None))
    liar.say("a", questions=(first, second))
    liar.say("a", questions=(replace(first, complete=True), replace(second, complete=True)))
    answers = liar.status("a").answers
    assert answers[b"q"].self_mask
    assert (answers[b"r"].self_mask, answers[b"r"].declined) == (None, reason)


def test_a_release_stores_the_tasks_notes(liar):
    assert_opens(liar, "abcd", "once")
    assert liar.ask("a", "once", b"1000", id=b"r") == [None]


def test_closing_another_question_does_not_lose_the_notes(liar):
    offers = liar.ask("abcd", "once")
    liar.say("abcd", questions=(liar.asked, replace(liar.asked, id=b"")))
    if liar.open_sum("abcd", offers) is not None:
        assert liar.ask("a", "once", b"1000", id=b"r") == [None]


def test_unpaid_values_under_dp(private):
    assert private.ask("a", "exact") == [None]
    assert private.answer("a").declined == "out_of_budget"


@pytest.mark.parametrize("restart", [False, True])
def test_questions_beyond_the_plan(private, restart):
    assert all(private.ask("a", "noised"))
    if restart:
        private.restart("a")
    assert private.ask("a", "noised", id=b"r") == [None]
    assert private.answer("a").declined == "out_of_budget"


def test_noised_values_are_paid_for_once_however_often_the_sum_forms(private):
    assert_opens(private, "abcd", "noised")
    assert_opens(private, "abc", "noised", attempt=1)
    assert private["a"].ledger.spent_on(private.job_id.hex()) == (QUESTION,)
