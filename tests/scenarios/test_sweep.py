"""The sweep passes, and fails as soon as any one guard is taken out."""

import inspect
import textwrap
from pkgutil import resolve_name

import pytest

from fedq_scenarios.simulator.sweep import check_schedule
from support.command import fedq

NODE, LINK = "fedq.protocol.node:", "fedq.protocol.link:Link."
UPDATES, REPLY = "fedq_sites.core.updates:Updates.", "fedq_sites.core.reply:Reply."
MEMORY = "fedq_sites.core.memory:Memory."
CORE = "fedq_aggregator.core."
GROUPS = CORE + "groups:Groups."

# The guard: its function, its text, and what takes its place.
GUARDS = {
    "store before sending": (NODE + "Host.take", "self._before_packets and", "False and"),
    "store the ticket": (UPDATES + "_accept", "self._host.put(update.key, update.record)", "pass"),
    "pay before offering": (UPDATES + "_offer", "seat.pay(learner.charge)", "pass"),
    "same rounding each time": (
        UPDATES + "_serve",
        "weight, record.secret",
        "weight, self._host.entropy(32)",
    ),
    "store the memory": (MEMORY + "_write", "self._host.put(self._key, self.values)", "pass"),
    "add landed updates again": (MEMORY + "__init__", "self._record.unwritten", "()"),
    "remember what was sent": (MEMORY + "add", "landing.late_factor * ", ""),
    "catch up after a restore": (UPDATES + "on_brief", "self._catch_up(brief.sequence)", "pass"),
    "withdraw a damaged update": (UPDATES + "_restore", " or values is None", ""),
    "take back the ledger": ("fedq_sites.core.site:Site._catch_up", "spending is None", "True"),
    "store before releasing": (REPLY + "_release", "self._save()", "self._seat.link.restate()"),
    "chunks in order, once": ("fedq.protocol.transfer:Sink.take", "offset != self.offset", "False"),
    "fresh packets only": (LINK + "_is_fresh", "header.counter <= self._seen", "False"),
    "restate until seen": (LINK + "packets", "now >= self._retry_s", "False"),
    "store the group": (GROUPS + "form", "self._host.put(group.key, group.record)", "pass"),
    "land once": (GROUPS + "_close", "self._host.put(group.key, None)", "pass"),
    "keep verdicts": (GROUPS + "on_status", "if v.ticket in status.tickets", "if False"),
    "expire on withdrawal": (GROUPS + "on_status", "not willing and", "False and"),
    "train on when stalled": (GROUPS + "holds_up", "not group.stalled", "True"),
    "late factor": (GROUPS + "_land", "rule.late_factor(clock - group.clock)", "1.0"),
    "checkpoint in one piece": (CORE + "uploads:Uploads.__init__", "offsets[name] if", "0 if"),
    "pods forget together": (CORE + "pods:PodMatching._match", "pod in self._forgetting", "False"),
}
GUARDS["enough sites"] = (
    CORE + "matching:OpenMatching._choose",
    "max(even_size, self.min_size)",
    "self.min_size - 1",
)
# Where the search for a failing schedule begins, for guards that few schedules need.
SEARCH_FROM = {
    "catch up after a restore": 24,
    "take back the ledger": 27,
    "fresh packets only": 45,
    "train on when stalled": 80,
    "pods forget together": 230,
}


def remove(monkeypatch, place, guard, instead):
    function = resolve_name(place)
    source = textwrap.dedent(inspect.getsource(function))
    assert guard in source, "The guard has moved."
    changed = {}
    exec(source.replace(guard, instead), function.__globals__, changed)
    monkeypatch.setattr(function, "__code__", changed[function.__name__].__code__)


def test_a_share_of_the_sweep_passes():
    assert "120 schedules passed" in fedq("scenario", "sweep", "--runs", 120, "--seed", 7000).stdout


@pytest.mark.slow
def test_the_whole_sweep_passes():
    assert (
        "2,000 schedules passed" in fedq("scenario", "sweep", "--runs", 2000, timeout=1200).stdout
    )


@pytest.mark.parametrize("name", GUARDS)
def test_the_sweep_fails_without_each_guard(name, monkeypatch):
    remove(monkeypatch, *GUARDS[name])
    first = SEARCH_FROM.get(name, 0)
    failure = next(filter(None, map(check_schedule, range(first, first + 300))), None)
    assert failure
    monkeypatch.undo()
    assert check_schedule(failure.seed) is None


def test_a_failure_is_printed_as_a_scenario_that_reproduces_it(monkeypatch, tmp_path):
    from fedq import run_scenario
    from fedq.errors import BrokenInvariantError

    remove(monkeypatch, *GUARDS["late factor"])
    failure = next(filter(None, map(check_schedule, range(50))))
    (tmp_path / "failure.toml").write_text(failure.scenario)
    with pytest.raises(BrokenInvariantError, match=failure.cause):
        run_scenario(tmp_path / "failure.toml", tmp_path / "out")
