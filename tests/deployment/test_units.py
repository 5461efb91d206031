"""The systemd units. No test can start a real one, so these run its command line by hand."""

import shlex
import subprocess
from pathlib import Path

from fedq_broker.tether import Tether


def settings(unit):
    return dict(line.split("=", 1) for line in Path(unit).read_text().splitlines() if "=" in line)


def test_systemd_accepts_them(deployment, mosquitto, program):
    deployment.provision("a")
    units = [str(path.absolute()) for path in Path().rglob("*.service")]
    assert len(units) == 3
    verify = [program("systemd-analyze"), "verify", *units]
    done = subprocess.run(verify, capture_output=True, text=True, check=True)
    assert "fedq-" not in done.stderr


def test_the_broker_can_write_nowhere_and_cannot_open_the_coordinators_keys(deployment):
    unit = settings(deployment.provision("a").folder / "fed/broker/fedq-broker.service")
    assert "ReadWritePaths" not in unit
    assert f"-{deployment.fed.tls_key_path.parent}" in shlex.split(unit["InaccessiblePaths"])


def test_a_job_stops_cleanly_and_one_that_fails_is_not_started_again(trio):
    def start(job):
        command = shlex.split(unit["ExecStart"].replace("%i", job))
        return Tether(command, cwd=unit["WorkingDirectory"])

    unit = settings("fed/fedq-aggregator@.service")
    Path("fed/jobs").mkdir()
    Path("fed/jobs/first.toml").write_text('[task]\nkind = "gwas-meta"\n')
    service = start("first")
    trio.until(lambda: trio.status("fed").get("connected"))
    service.process.terminate()
    assert service.process.wait(60) == int(unit["SuccessExitStatus"])
    assert Path("fed/results/first/summary.json").exists()
    service.kill()

    service = start("missing")
    assert service.process.wait(60) == 1
    assert unit["Restart"] == "on-abnormal"  # After a signal, and never after an exit code.
    service.kill()
