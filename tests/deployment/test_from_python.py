import json

import pytest

import fedq


def test_a_federation_is_set_up_from_python(tmp_path):
    fed, site = tmp_path / "fed", tmp_path / "north; rm"
    (data := tmp_path / "north.csv").write_text("x,y\n1,2\n")
    fedq.command("init", fed, "--broker", "mqtts://127.0.0.1:8883")
    fedq.command("site", "init", site, "--name", "north", "--data", data)
    fedq.command("enroll", fed, site / "card.json")
    join = "site", "join", site, fed / "invitations" / "north.json"
    with pytest.raises(fedq.FedqError, match=r"not accepted.*\n.*--fingerprint"):
        fedq.command(*join)
    fedq.command(*join, "--yes")
    assert json.loads(fedq.command("status", site, "--json"))["roster"]["sites"] == ["north"]


def test_a_mistake_is_raised_with_its_cause_and_remedy(tmp_path):
    with pytest.raises(fedq.FedqError) as raised:
        fedq.command("status", tmp_path)
    assert raised.value.cause.startswith(f"{tmp_path} is not the folder")
    assert raised.value.remedy.startswith("Name one")
    with pytest.raises(fedq.FedqError, match="No such option: --colour"):
        fedq.command("status", tmp_path, "--colour")


def test_a_federation_without_sites_says_what_comes_next(tmp_path):
    fed, job = tmp_path / "fed", tmp_path / "job.toml"
    job.write_text('[task]\nkind = "linear"\ntarget = "y"\n')
    fedq.command("init", fed, "--broker", "mqtts://127.0.0.1:8883")
    with pytest.raises(fedq.FedqError, match="fedq enroll"):
        fedq.command("aggregator", "run", fed, job, "--out", tmp_path / "out")
    assert "certificate, for 90 days" in fedq.command("renew", fed, "--days", 90)


def test_the_status_of_a_scenario_points_to_its_report(tmp_path):
    fedq.run_scenario("late-joiner", tmp_path)
    with pytest.raises(fedq.FedqError, match="fedq report"):
        fedq.command("status", tmp_path)
