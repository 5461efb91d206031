import math
from itertools import islice
from pathlib import Path

import pytest
from hypothesis import given

from fedq.errors import FedqError
from fedq_scenarios.scenario import library, parse_scenario, read_scenario
from fedq_scenarios.schedule.agenda import steps
from fedq_scenarios.schedule.traces import read_trace
from fedq_scenarios.schedule.windows import windows
from support.fuzz import changed_anywhere

GOOD = {
    "duration_s": 1000,
    "job": {"task": {"kind": "linear", "target": "y"}},
    "faults": {"loss": 0.1},
    "sites": [
        {"name": "a", "count": 2, "link": {"up_s": 60, "down_s": 40}},
        {"name": "b", "online": [[0, 100], [100, 150]], "period_s": 400},
    ],
    "events": [{"at_s": 5, "do": "kill", "who": "b"}],
}


def test_windows_repeat_and_join():
    scenario = parse_scenario(GOOD, Path())
    assert list(windows(scenario, scenario.each_site[2])) == [(0, 150), (400, 550), (800, 950)]


def test_random_outages_have_the_stated_uptime():
    scenario = parse_scenario(GOOD | {"duration_s": 10**6}, Path())
    up_s = sum(stop - start for start, stop in windows(scenario, scenario.each_site[0]))
    assert up_s / 10**6 == pytest.approx(0.6, abs=0.02)


@pytest.mark.parametrize("name", library())
def test_a_scenario_reads_back_as_it_is_written(name, tmp_path):
    (tmp_path / "copy.toml").write_text((scenario := read_scenario(name)).to_toml())
    assert read_scenario(tmp_path / "copy.toml") == scenario


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"events": [{"at_s": 1, "do": "kill", "who": "c"}]}, "'c', which is not in the scenario"),
        ({"events": [{"at_s": 1, "do": "join", "who": "broker"}]}, "cannot befall the broker"),
        ({"events": [{"at_s": 1, "do": "crush", "who": "b"}]}, "Choose one of"),
        ({"sites": [{"name": "a"}, {"name": "b"}, {"name": "A"}]}, "Two sites are named"),
        ({"sites": [{"name": "a/#", "count": 3}]}, "cannot be a site's name"),
        ({"sites": [{"name": "b"}]}, "there is 1 site"),
        ({"sites": [{"name": "b", "online": [[9, 3]]}]}, "must end after it starts"),
        ({"sites": [{"name": "a", "count": 2}, {"name": "b", "data": "no.csv"}]}, "does not exist"),
        ({"duration_s": 1e9}, "would change more than"),
    ],
)
def test_a_wrong_scenario_names_its_fault(change, says):
    with pytest.raises(FedqError, match=says):
        parse_scenario(GOOD | change, Path())


@given(changed_anywhere(GOOD))
def test_any_table_is_a_scenario_or_a_clear_error(table):
    try:
        times = [step.at_s for step in islice(steps(parse_scenario(table, Path())), 100)]
        assert times == sorted(times)
    except FedqError as error:
        assert error.cause.startswith("scenario")


@pytest.mark.parametrize(
    "text",
    [
        "time_s,online\n0,1\n60,0\n90.5,1\n",
        "Link log\n\nTime;Online\n90,5;UP\n0;up\n60;Down\n",
        "time,online\n2026-03-04 23:59:30,yes\n2026-03-05 00:00:30,no\n2026-03-05T00:01:00.5,yes\n",
        "time,online\n2026/03/04 23:59:30,1\n2026/03/05 00:00:30,0\n2026/03/05 00:01:00.5,1\n",
        "time\tonline\n1772668770\t1\n1772668830\t0\n1772668860.5\t1\n",
    ],
)
def test_a_trace_reads_alike_however_it_was_saved(tmp_path, text):
    (tmp_path / "trace.csv").write_text(text)
    assert read_trace(tmp_path / "trace.csv") == [(0, 60), (90.5, math.inf)]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("time,online\n03/04/2026 10:00,1\n", "row 2, column `time`.*\n.*ambiguous"),
        ("time,online\n0,1\n5,maybe\n", "row 3, column `online`"),
        ("start,end\n0,5\n9,7\n", "row 3.*ends before it starts"),
        ("start,end\n46085.91,46086.08\n", "a spreadsheet's count of days"),
        ("from,to\n0,5\n", "not a link's trace"),
    ],
)
def test_a_wrong_trace_names_its_fault(tmp_path, text, says):
    (tmp_path / "trace.csv").write_text(text)
    with pytest.raises(FedqError, match=says):
        read_trace(tmp_path / "trace.csv")
