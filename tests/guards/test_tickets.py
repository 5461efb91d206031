"""A lying aggregator asks for updates. Each lie is refused, or yields only noise."""

from dataclasses import replace as changed
from itertools import combinations

import numpy as np
import pytest
from msgspec.structs import replace

from fedq.protocol.masks import Mask, MaskedUpload, pairwise_masks, public_key
from fedq.protocol.messages import (
    Landing,
    Order,
    Parcel,
    Signed,
    UpdateOffer,
    Verdict,
    encode,
    model_stream,
)
from guards.liar import HEAD, MODEL, Liar, added, grid_of, looks_uniform
from guards.toy import SIZE, step_of
from guards.world import SAMPLES, identity, job_of, roster_of


@pytest.fixture
def liar(tmp_path):
    return Liar(tmp_path, job_of())


@pytest.fixture
def pods(tmp_path):
    return Liar(tmp_path, job_of(mode="pods"), "abcdef")


def resigned(offer, signer, **fields):
    """What a site that colludes can sign."""
    return replace(offer.read(UpdateOffer), **fields).signed_by(identity(signer))


def opened(uploads, head=HEAD):
    grid = grid_of(head, len(uploads))
    sums = added(grid.frame, uploads.values()).open(len(uploads))
    return None if sums is None else sums[0] * grid.units[0]


def mean_step(names, weights=(1, 1, 1)):
    total = sum(SAMPLES[name] for name in names)
    return sum(w * SAMPLES[n] / total * step_of(n) for n, w in zip(names, weights, strict=True))


def assert_refused(liar, ticket, reason):
    assert liar.collect("a", ticket) == {}
    assert reason in liar.refusals("a")


def land(liar, names, landing=None):
    ticket = liar.ticket(liar.train(names))
    assert opened(liar.collect(names, ticket)) is not None
    if landing:
        liar.say(names, tickets=(), verdicts=(Verdict(ticket.id, landing),))
    return ticket


def test_an_honest_ticket_opens_the_weighted_mean(liar):
    uploads = liar.collect("abc", liar.ticket(liar.train("abc")))
    assert opened(uploads) == pytest.approx(mean_step("abc"), abs=1e-5)


def test_one_upload_and_every_incomplete_group_are_uniform(liar):
    uploads = liar.collect("abcd", liar.ticket(liar.train("abcd")))
    frame = grid_of().frame
    for size in (1, 2, 3):
        for some in combinations("abcd", size):
            total = added(frame, [uploads[name] for name in some])
            assert looks_uniform(total.content)
            assert total.open(size) is None
            words = total.content.view("<i4")[:SIZE]
            assert all(abs(np.corrcoef(words, step_of(n))[0, 1]) < 0.15 for n in some)
    assert not looks_uniform(added(frame, uploads.values()).content)


def test_two_uploads_of_one_site_do_not_subtract(liar):
    first, second = (liar.collect("a", liar.ticket(liar.train("abc")))["a"] for _ in range(2))
    assert looks_uniform(first.view("<i4") - second.view("<i4"))


@pytest.mark.parametrize("names", ["a", "ab"])
def test_too_small_a_group(liar, names):
    assert_refused(liar, liar.ticket(liar.train(names)), "too_few_sites")


def test_one_site_twice(liar):
    a, b = liar.train("ab")
    (b_again,) = liar.train("b")
    assert_refused(liar, liar.ticket([a, b, b_again]), "site_twice")


def test_a_copied_public_key(liar):
    a, b, c = liar.train("abc")
    copy = resigned(c, "c", key=b.read(UpdateOffer).key)
    assert_refused(liar, liar.ticket([a, b, copy]), "copied_key")


def test_a_copied_key_gives_no_copied_mask_even_unchecked():
    """b adds its mask with c and subtracts its mask with a, so equal seeds would cancel."""
    mine, theirs = public_key(b"b" * 32), public_key(b"a" * 32)
    masks = pairwise_masks("b", b"b" * 32, {"a": theirs, "b": mine, "c": theirs}, b"ticket")
    frame, fills = grid_of().frame, [lambda _, words: words.fill(0)] * 3
    assert looks_uniform(MaskedUpload(frame, fills, masks).read(0, frame.size))
    alike = [Mask(masks[0].seed, mask.subtract) for mask in masks]
    assert not looks_uniform(MaskedUpload(frame, fills, alike).read(0, frame.size))


def test_a_key_that_makes_the_shared_secret_known(liar):
    a, b, c = liar.train("abc")
    assert_refused(liar, liar.ticket([a, b, resigned(c, "c", key=bytes(32))]), "weak_key")


def test_differing_tickets_yield_noise(liar):
    offers = liar.train("abc")
    uploads = liar.collect("a", liar.ticket(offers))
    uploads |= liar.collect("bc", liar.ticket(offers, replace(HEAD, clock=1e6)))
    assert len(uploads) == 3
    assert opened(uploads) is None
    assert looks_uniform(added(grid_of().frame, uploads.values()).content)


@pytest.mark.parametrize("restart", [False, True])
def test_a_second_ticket_for_one_update(liar, restart):
    a, b, c, d = liar.train("abcd")
    first = liar.ticket([a, b, c])
    upload = liar.collect("a", first)["a"]
    liar.say("a", 0.1, tickets=())
    if restart:
        liar.restart("a")
    assert_refused(liar, liar.ticket([a, b, d]), "no_unspent_offer")
    assert np.array_equal(liar.collect("a", first)["a"], upload)


def test_an_expired_ticket_does_not_free_its_update(liar):
    a, b, c, d = liar.train("abcd")
    first = liar.ticket([a, b, c])
    assert liar.collect("a", first)
    liar.say("a", tickets=(), verdicts=(Verdict(first.id),))
    assert_refused(liar, liar.ticket([a, b, d]), "no_unspent_offer")


def test_a_ticket_that_the_aggregator_did_not_sign(liar):
    assert_refused(liar, liar.ticket(liar.train("abc"), signer="b"), "bad_signature")


def test_a_forged_offer(liar):
    a, b, c = liar.train("abc")
    forged = resigned(c, "aggregator", key=public_key(b"k" * 32))
    assert_refused(liar, liar.ticket([a, b, forged]), "bad_signature")


def test_an_offer_with_its_samples_altered(liar):
    a, b, c = liar.train("abc")
    altered = Signed(encode(replace(c.read(UpdateOffer), samples=1)), c.signature)
    assert_refused(liar, liar.ticket([a, b, altered]), "bad_signature")


def test_an_offer_replayed_from_another_job(liar):
    (old,) = liar.train("c")
    liar.begin(job_of(), b"2")
    assert_refused(liar, liar.ticket([*liar.train("ab"), old]), "other_job")


def test_an_offer_replayed_within_the_job_yields_noise(liar):
    a, b, c = liar.train("abc")
    earlier = liar.collect("c", liar.ticket([a, b, c]))
    ticket = liar.ticket([*liar.train("ab"), c])
    uploads = liar.collect("abc", ticket)
    assert set(uploads) == {"a", "b"}
    assert looks_uniform(added(grid_of().frame, [*uploads.values(), earlier["c"]]).content)


def test_an_offer_for_another_model(liar):
    a, b, c = liar.train("abc")
    assert_refused(liar, liar.ticket([a, b, resigned(c, "c", subject=b"x")]), "other_subject")


def test_a_site_that_is_not_on_the_pinned_roster(liar):
    a, b, c = liar.train("abc")
    assert_refused(liar, liar.ticket([a, b, resigned(c, "e", site="e")]), "other_roster")


def test_a_roster_that_the_operator_never_consented_to(liar):
    wider = roster_of("abcde", revision=2)
    for name in "bc":
        liar.setups[name] = changed(liar.setups[name], rosters=(liar.roster, wider))
        liar.restart(name)
    assert_refused(liar, liar.ticket(liar.train("abc"), roster=wider.hash), "other_roster")


def test_a_false_clock_cannot_silence_the_other_members(liar):
    late = replace(HEAD, clock=1e12)
    offers = liar.train("a", late) + liar.train("bc")
    uploads = liar.collect("abc", liar.ticket(offers, late))
    assert opened(uploads) == pytest.approx(mean_step("abc", (1, 0.1, 0.1)), abs=1e-5)


def test_a_false_clock_in_a_verdict_cannot_amplify_one_member(liar):
    ticket = land(liar, "abc")
    liar.say("a", tickets=(), verdicts=(Verdict(ticket.id, Landing(1, 1e6, 1.0)),))
    wide = replace(HEAD, ranges=(1e7,))
    total = opened(liar.collect("abc", liar.ticket(liar.train("abc"), wide)), wide)
    assert total is None or abs(np.corrcoef(total, step_of("a"))[0, 1]) < 0.95


def test_a_false_range_does_not_reveal_each_members_signs(pods):
    narrow = replace(HEAD, ranges=(1e-12,))
    total = opened(pods.collect("abc", pods.ticket(pods.train("abc"), narrow)), narrow)
    if total is not None:
        rest = total / 1e-12 * sum(SAMPLES[name] for name in "abc")
        for name in "abc":
            signs = np.sign(rest)
            assert np.mean(signs == np.sign(step_of(name))) < 0.9
            rest -= SAMPLES[name] * signs


def test_a_pod_lands_again_and_again(pods):
    land(pods, "abc", Landing(1, 0.0, 1.0))
    land(pods, "abc")


@pytest.mark.parametrize("names", ["abd", "abcd"])
def test_a_pod_with_other_members(pods, names):
    assert_refused(pods, pods.ticket(pods.train(names)), "broken_pod")


@pytest.mark.parametrize("fields", [{"clock": 50.0}, {"model": Parcel.of(MODEL + 1)}])
def test_a_pod_with_two_bases(pods, fields):
    model = MODEL + 1 if "model" in fields else MODEL
    offers = pods.train("a", replace(HEAD, **fields), model) + pods.train("bc")
    assert_refused(pods, pods.ticket(offers), "broken_pod")


@pytest.mark.parametrize("false", [None, Landing(1, 0.0, 0.5), Landing(1, 9.0, 1.0)])
def test_a_pod_with_false_verdicts(pods, false):
    ticket = land(pods, "abc")
    pods.say("a", tickets=(), verdicts=(Verdict(ticket.id, false),))
    pods.say("bc", tickets=(), verdicts=(Verdict(ticket.id, Landing(1, 0.0, 1.0)),))
    later = replace(HEAD, version=1, clock=10.0)
    assert_refused(pods, pods.ticket(pods.train("abc", later), later), "broken_pod")


def test_a_model_that_is_not_the_announced_one_is_not_trained_on(pods):
    assert pods.train("a", HEAD, MODEL + 1) == [None]
    assert "wrong_content" in pods.refusals("a")


def test_an_offer_names_the_whole_hash_of_its_base(pods):
    pods.say("a", order=Order(1, HEAD))
    other = replace(HEAD, model=replace(HEAD.model, hash=HEAD.model.hash[:12] + bytes(20)))
    pods.provide("a", model_stream(HEAD, 1), MODEL)
    pods.say("a", 3, order=Order(1, other))
    offer = pods.status("a").offer
    assert offer is None or offer.read(UpdateOffer).base_hash == HEAD.model.hash
