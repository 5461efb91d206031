"""Honest parties, and bad luck."""

from fedq_scenarios.scenario import AGGREGATOR
from guards import toy
from guards.world import World, job_of


def version(world):
    return world.aggregator.view()["version"]


def test_a_failed_job_that_is_run_again_resumes(tmp_path):
    world = World(tmp_path, job_of(updates=10), "abc")
    world.run(60, lambda: version(world) == 2)
    (tmp_path / "c.txt").write_text("unreadable")
    world.restart("c")
    assert world.run_to_end().error
    world.run(60)
    (tmp_path / "c.txt").write_text("150")
    world.restart("c")
    world.restart(AGGREGATOR)
    assert world.run_to_end().error is None
    assert version(world) == 10


def test_a_crash_while_the_study_works_on_an_opened_sum(tmp_path):
    world = World(tmp_path, job_of(), "abc", study_s=20)
    world.run(200, lambda: any(a["left"] == "self-mask" for a in world.log("a", "audit")))
    world.run(10)
    world.restart(AGGREGATOR)
    assert world.run_to_end().error is None


def test_a_site_that_lost_its_state_and_has_more_rows(tmp_path):
    world = World(tmp_path, job_of(updates=10), "abc")
    world.run(60, lambda: version(world) == 2)
    (tmp_path / "c.txt").write_text("151")
    world.restart("c", {})
    assert world.run_to_end(100), "the job neither ends nor fails"


def test_a_crash_during_the_first_question_does_not_charge_it_twice(tmp_path, monkeypatch):
    monkeypatch.setattr("fedq_aggregator.core.course.open_study", toy.study_of_one_sum)
    world = World(tmp_path, job_of(dp=True), "abc")
    world.run(60, lambda: all(world[name].view()["charges"] for name in "abc"))
    world.parties["c"].kill()
    world.restart(AGGREGATOR)
    world.run(10)
    world.restart("c")
    assert world.run_to_end().error is None
