from itertools import pairwise

import pytest

from fedq_scenarios.scenario import library, read_scenario
from fedq_scenarios.schedule.windows import windows
from fedq_scenarios.simulator.recording import simulate as record
from support.simulated import custom_job, simulate, summary_of

PRIVATE = {"task": {"kind": "custom"}}


@pytest.mark.parametrize("name", library())
def test_each_library_scenario_meets_its_expectations(name, tmp_path):
    assert record(read_scenario(name), tmp_path).unmet == []


def test_the_sites_of_that_scenario_really_are_never_online_together():
    scenario = read_scenario("never-online-together")
    spells = sorted(spell for site in scenario.each_site for spell in windows(scenario, site))
    assert all(earlier[1] < later[0] for earlier, later in pairwise(spells))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("job", [custom_job(10**4), PRIVATE | {"training": {"updates": 400}}])
def test_three_online_sites_never_idle_for_an_absent_one(tmp_path, job, seed):
    flaky = {"name": "flaky", "count": 3, "train_s": 100, "link": {"up_s": 150, "down_s": 2000}}
    sites = [{"name": "steady", "count": 3, "train_s": 100}, flaky | {"bytes_per_s": 1000}]
    simulation = simulate(tmp_path, job=job, sites=sites, seed=seed, duration_s=10_000)
    # Outages last half an hour. Noticing one, and a late site's turn, take a few minutes.
    for name in "steady-1", "steady-2", "steady-3":
        trained = sorted(
            line["trained_s"][line["sites"].index(name)]
            for line in simulation.log("ledger")
            if name in line["sites"]
        )
        assert len(trained) > 45
    times = [line["time_s"] for line in simulation.log("ledger")]
    assert max(later - earlier for earlier, later in pairwise(times)) < 500


def test_budgets_are_paced_so_that_slow_sites_get_to_spend_theirs(tmp_path):
    sites = [{"name": "fast", "count": 3, "train_s": 10}, {"name": "slow", "train_s": 100}]
    simulation = simulate(tmp_path, job=PRIVATE, sites=sites)
    assert summary_of(simulation)["state"] == "done"
    assert min(summary_of(simulation)["updates"].values()) >= 37


@pytest.mark.parametrize("at_s", [0, 500])
def test_an_absent_site_does_not_stop_a_private_job(tmp_path, at_s):
    sites, events = [{"name": "s", "count": 4}], [{"at_s": at_s, "do": "kill", "who": "s-2"}]
    simulation = simulate(tmp_path, job=PRIVATE, sites=sites, events=events)
    assert summary_of(simulation)["state"] == "done"
    assert simulation.clock.now < 4000


def test_a_site_that_leaves_frees_the_groups_that_wait_on_it(tmp_path):
    events = [{"at_s": 200, "do": "leave", "who": "s-1", "when": "uploading"}]
    simulation = simulate(
        tmp_path, job=custom_job(10), sites=[{"name": "s", "count": 4}], events=events
    )
    (expired,) = [line for line in simulation.log("timeline") if line["event"] == "expired"]
    assert expired["why"] == "s-1 left"
    assert summary_of(simulation)["left"] == {"s-1": "left"}


def test_a_stalled_groups_uploads_outlive_the_aggregator_and_their_senders(tmp_path):
    sites = [{"name": "early", "count": 2, "train_s": 10}, {"name": "late", "train_s": 50}]
    events = [
        {"at_s": 30, "do": "kill", "who": "late", "when": "uploading"},
        *({"at_s": 300, "do": "kill", "who": who} for who in ("early-1", "early-2")),
        {"at_s": 400, "do": "restart", "who": "aggregator"},
        {"at_s": 500, "do": "restart", "who": "late"},
    ]
    simulation = simulate(tmp_path, job=custom_job(5), sites=sites, events=events, duration_s=600)
    assert [line["time_s"] > 500 for line in simulation.log("ledger")] == [True]


def test_state_stays_flat_as_groups_land(tmp_path):
    sizes = []
    for passes in 60, 400:
        sites = [{"name": "s", "count": 4, "train_s": 1}]
        simulation = simulate(tmp_path, job=custom_job(400), sites=sites, duration_s=passes)
        stores = [process.store for process in (simulation.aggregator, *simulation.sites.values())]
        sizes.append(sum(not key.startswith("version/") for store in stores for key in store.facts))
        assert len(stores[0].keys("version/")) <= 11
    assert max(sizes) < 70


def test_a_late_joiner_with_a_class_of_its_own_stops_rather_than_lose_those_rows(tmp_path):
    sites = []
    for name, labels in {"a": "xyz", "b": "xyz", "c": "xyz", "late": "xyw"}.items():
        rows = (f"{number % 7},{labels[number % 3]}\n" for number in range(60))
        (path := tmp_path / f"{name}.csv").write_text("size,type\n" + "".join(rows))
        sites.append({"name": name, "data": str(path)})
    job = custom_job(20) | {"task": {"kind": "softmax", "target": "type"}}
    simulation = simulate(
        tmp_path, job=job, sites=sites, events=[{"at_s": 300, "do": "join", "who": "late"}]
    )
    assert "task.labels" in simulation.history.errors["late"]
    assert summary_of(simulation)["state"] == "done"
