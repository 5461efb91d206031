"""Running a scenario on the wall clock."""

import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from fedq.contract import decode
from fedq.errors import FedqError, Rejected
from fedq.protocol.link import Header
from fedq.protocol.sealing import Sealer
from fedq.provisioning.federation import FederationFolder
from fedq.provisioning.files import write_document
from fedq.runtime.endpoint import parse_address
from fedq_scenarios.generated.cohorts import site_data, trainer_of
from fedq_scenarios.live.export import export_results
from fedq_scenarios.live.pace import Pace, choose_pace, compressed, crashing_path, pace_path
from fedq_scenarios.live.proxy import Proxy, proxies
from fedq_scenarios.live.stage import Stage
from fedq_scenarios.local.nursery import Nursery
from fedq_scenarios.local.workspace import Plan
from fedq_scenarios.progress import progress_bar
from fedq_scenarios.results.folder import DATA, LIVE, fresh_folder
from fedq_scenarios.results.outcome import Outcome, conclude
from fedq_scenarios.scenario import AGGREGATOR, BROKER, Scenario
from fedq_scenarios.schedule.agenda import Agenda, Step, late_joiners
from fedq_scenarios.schedule.faults import delays_s
from fedq_scenarios.simulator.clock import Clock
from fedq_scenarios.simulator.network import BROKER_PATIENCE_S
from fedq_scenarios.simulator.wiretap import is_mid_upload

_TICK_S = 0.01


def run_live(scenario: Scenario, out: Path, speed: float | None = None) -> Outcome:
    """`speed` is the scenario's seconds in each real one."""
    pace = choose_pace(scenario, speed)
    nursery = Nursery(len(pace.train_s), main="fedq_scenarios.live.child")
    with closing(nursery), fresh_folder(out, scenario, "live"):
        workspace = out / LIVE
        data = site_data(scenario, out / DATA)
        plan = Plan(compressed(scenario.job, pace.speed), data, trainer_of(scenario))
        with Stage(plan, workspace, nursery) as stage:
            write_document(pace_path(workspace), pace)
            with proxies(parse_address(stage.url).port) as make_proxy:
                run = _Run(scenario, pace, stage, make_proxy)
                run.perform()
        links = {name: proxy for name, proxy in run.links.items() if name != AGGREGATOR}
        loss = export_results(scenario, pace.speed, data, out, links)
        errors = {name: failure.cause for name, failure in stage.failures.items()}
        return conclude(out, scenario.expect, run.incidents, loss, errors)


class _Run:
    def __init__(
        self, scenario: Scenario, pace: Pace, stage: Stage, make_proxy: Callable[..., Proxy]
    ) -> None:
        self.incidents: list[Step] = []
        self.links = {AGGREGATOR: make_proxy()}
        for site in scenario.each_site:
            link = self.links[site.name] = make_proxy(
                latency_s=site.latency_s / pace.speed, bytes_per_s=site.bytes_per_s * pace.speed
            )
            link.broker_patience_s = BROKER_PATIENCE_S / pace.speed
            link.black_hole()
        stage.urls = {name: link.url for name, link in self.links.items()}
        self._scenario, self._speed, self._stage = scenario, pace.speed, stage
        self._clock, self._began_s = Clock(), 0.0
        self._chance = scenario.chance("restarts")
        self._agenda = Agenda(scenario, self._clock, self._apply)
        # Each party's newest incident that started or stopped it.
        self._last: dict[str, Step] = {}
        # Held steps are applied from the proxies' thread, while the upload waits.
        self._lock = threading.RLock()

    @property
    def _now_s(self) -> float:
        return (time.monotonic() - self._began_s) * self._speed

    def perform(self) -> None:
        try:
            self._begin()
            duration_s = self._scenario.duration_s
            with progress_bar(f"Running at {self._speed:g}x", duration_s) as show_time:
                while self._clock.now < duration_s and not self._tick():
                    show_time(self._clock.now)
                    time.sleep(_TICK_S)
        except FedqError:
            if not self._stage.failures:  # Those belong in the outcome.
                raise
        finally:
            with self._lock:
                self._agenda.held.clear()

    def _begin(self) -> None:
        scenario, stage = self._scenario, self._stage
        stage.start_and_wait(*sorted(stage.plan.sites.keys() - late_joiners(scenario)))
        stage.start_and_wait(AGGREGATOR)
        self._began_s = time.monotonic()
        self._set_faults(on=True)
        self._clock.at(scenario.faults.until_s, partial(self._set_faults, on=False))
        for site in {event.who for event in scenario.events if event.when == "uploading"}:
            self._watch_uploads(site)
        self._agenda.begin()

    def _tick(self) -> bool:
        """Whether the job has ended."""
        if self._stage.poll():
            return True
        with self._lock:
            while self._stage.crashed:
                crash = self._note(Step(0, "crash", self._stage.crashed.pop()))
                pause_s = 2 * self._scenario.faults.restart_s * self._chance.random()
                self._clock.at(crash.at_s + pause_s, self._revive, crash)
            self._clock.run(min(self._now_s, self._scenario.duration_s), lambda: False)
        return False

    def _set_faults(self, *, on: bool) -> None:
        faults, marker = self._scenario.faults, crashing_path(self._stage.workspace.out)
        for name, link in self.links.items():
            chance = self._scenario.chance("network", name)
            link.delays_s = partial(delays_s, faults, chance, self._speed) if on else None
        self._stage.expects_crashes = faults.crash > 0
        marker.touch() if on else marker.unlink()

    def _revive(self, crash: Step) -> None:
        if self._last[crash.who] is crash:
            self._stage.start(crash.who)

    def _watch_uploads(self, site: str) -> None:
        federation = FederationFolder(self._stage.workspace.folder(AGGREGATOR))
        sealer = Sealer(federation.identity, federation.membership().rosters[-1].sites[site], bytes)

        def inspect(payload: bytes) -> bool:
            """The chunk that sets off the held steps is lost, so that the upload is incomplete."""
            if site not in self._agenda.held or not _is_mid_upload(sealer, payload):
                return True
            with self._lock:
                self._agenda.on_uploading(site)
            return False

        self.links[site].inspect = inspect

    def _note(self, step: Step) -> Step:
        self.incidents.append(step := step._replace(at_s=self._now_s))
        if step.do in ("crash", "kill", "restart", "join", "leave"):
            self._last[step.who] = step
        return step

    def _apply(self, step: Step) -> None:
        stage, who = self._stage, self._note(step).who
        match step.do:
            case "link_down" | "link_up":
                self.links[who].black_hole(step.do == "link_down")
            case "disconnect" | "connect":
                self.links[who].cut(step.do == "disconnect")
            case "kill":
                stage.kill(who)
            case "join":
                stage.join(who)
            case "leave":
                stage.leave(who)
            case _ if step.do == "restart" or who == BROKER:
                stage.restart(who)
            case _:
                stage.touch_state(who, step.do)


def _is_mid_upload(sealer: Sealer, payload: bytes) -> bool:
    with suppress(Rejected):  # Such as an echo.
        raw, chunk = sealer.unseal(bytearray(payload))
        return is_mid_upload(decode(bytes(raw), Header), chunk)
    return False
