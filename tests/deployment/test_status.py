"""`fedq status` on what others have put into a status file."""

from pathlib import Path

from fedq.job import parse_job
from fedq.runtime.exports import write_status

JOB = {"id": "ab" * 16, "settings": parse_job({"task": {"kind": "linear", "target": "y"}})}


def test_a_name_in_a_sites_error_cannot_redraw_the_screen(deployment):
    deployment.provision("a")
    job = JOB | {"state": "failed", "why": "No column `y\x1b[2J`.", "training": False}
    view = {"connected": True, "dropped": {}, "job": job | {"offered": 0, "charges": []}}
    write_status(Path("a/status.json"), view, running=True)
    assert r"No column `y\x1b[2J`." in deployment.fedq("status", "a")


def test_one_sites_absurd_charges_do_not_hide_the_others(deployment):
    def site(**charge):
        return {"online": False, "charges": [charge]}

    sites = {"a": site(rate=1, noise=2), "b": site(rate=0.5, noise=1e-200)}
    write_status(Path("status.json"), {"job": JOB, "sites": sites, "phase": ""}, running=False)
    found = deployment.status(".")["sites"]
    assert (round(found["a"]["epsilon"]), found["b"]["epsilon"]) == (2, None)
