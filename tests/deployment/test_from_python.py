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
    with pytest.raises(fedq.FedqError, match="not accepted"):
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
