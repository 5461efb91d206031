"""The `custom` task: a model that the sites bring, each from its own copy of a Python file."""

import sys
from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import safetensors.numpy

from fedq.adapters.failures import users_code
from fedq.adapters.layout import Layout, differences, layout_of, pack, statistics_of, unpack
from fedq.adapters.site import INITIAL, TrainerSite, non_finite
from fedq.contract import (
    Outcome,
    Participant,
    Question,
    SiteContext,
    Start,
    Statements,
    Study,
    StudyContext,
    Trainer,
    Weights,
)
from fedq.errors import FedqError
from fedq.job import Job

_BUILT_IN_ONLY = ("steps", "batch_size", "learning_rate", "converge", "l1", "l2")


def load_trainer(reference: str) -> Callable[[Path], Trainer]:
    """Runs FILE.py of "FILE.py:NAME", and returns its NAME. It may import files beside it."""
    file, _, name = reference.rpartition(":")
    if not file or not name.isidentifier():
        raise FedqError(
            f"`{reference}` does not name a trainer.",
            "Write FILE.py:NAME, where NAME(path) builds the trainer from a site's data.",
        )
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise FedqError(f"The trainer's file {path} does not exist.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # Last, so that a `torch.py` there shadows nothing.
    alias = f"fedq_trainer_{path.stem}"
    module = sys.modules[alias] = ModuleType(alias)
    module.__file__ = str(path)
    with users_code(f"Loading {file}"):
        # From the source, never from cached bytecode, which misses an edit within one second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    factory: Callable[[Path], Trainer] | None = getattr(module, name, None)
    if not callable(factory):
        own = [k for k, v in vars(module).items() if getattr(v, "__module__", "") == alias]
        raise FedqError(
            f"{file} has no function or class named `{name}`.",
            f"It defines: {', '.join(own)}." if own else "",
        )
    return factory


def participant(context: SiteContext) -> Participant:
    _refuse_unused_settings(context.job)
    return TrainerSite(context)


def study(context: StudyContext) -> Study:
    _refuse_unused_settings(context.job)
    layout, sites = _majority(context)
    if context.earlier_model is None:
        weights = yield from _fetch_initial(layout, sites)
    else:
        weights = _read_model(context.earlier_model, layout, "The earlier model")
    return Start(weights, pack(layout), statistics_of(layout))


def _refuse_unused_settings(job: Job) -> None:
    unused = [f"training.{name}" for name in _BUILT_IN_ONLY if getattr(job.training, name)]
    if job.evaluation.holdout:
        unused.append("evaluation.holdout")
    if unused:
        raise FedqError(
            f"A `custom` job's trainer would ignore {', '.join(unused)}.",
            "Remove that from the job, and set it in the trainer.",
        )


def _majority(context: StudyContext) -> tuple[Layout, list[str]]:
    """The commonest layout, and its sites. Each of the others reports its own difference."""
    layouts = {name: unpack(site.description) for name, site in sorted(context.profiles.items())}
    camps = defaultdict(list)
    for name, layout in layouts.items():
        if layout:
            camps[frozenset(layout.items())].append(name)
    sites: list[str] = max(camps.values(), key=len, default=[])
    common = layouts[sites[0]] if sites else {}
    if len(sites) < min(context.job.groups.min_size, len(layouts)):
        faults = [
            f"At {name}, {differences(layout, common) or 'they cannot be read'}."
            for name, layout in layouts.items()
            if name not in sites
        ]
        raise FedqError(
            f"The sites' tensors differ, and a group needs {context.job.groups.min_size} sites "
            f"that agree. Compared with {', '.join(sites) or 'none'}:\n" + "\n".join(faults),
            "Give every site the same model. No shape may depend on a site's own records.",
        )
    return common, sites


def _fetch_initial(layout: Layout, sites: list[str]) -> Generator[Question, Outcome, Weights]:
    """From one site, since models are large; if two fail, from whichever site answers."""
    for asked, enough in (*(([site], 0) for site in sites[:2]), (sites, 1)):
        outcome = yield Question(INITIAL, sites=tuple(asked), enough=enough, summed=False)
        bodies = outcome.by_site if isinstance(outcome, Statements) else {}
        for site in sorted(bodies):
            with suppress(FedqError):
                return _read_model(bodies[site], layout, site)
    raise FedqError(
        f"None of {', '.join(sites)} sent a usable initial model.",
        "Check that they are online, and read their logs.",
    )


def _read_model(body: bytes, layout: Layout, source: str) -> Weights:
    try:
        weights = safetensors.numpy.load(body)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
        raise FedqError(f"{source} is not a safetensors file of NumPy types.") from None
    if faults := differences(layout_of(weights, statistics_of(layout)), layout):
        raise FedqError(f"{source} does not match the sites' trainers: {faults}.")
    if broken := non_finite(weights):
        raise FedqError(f"{source} has NaN or infinity in `{broken}`.")
    return {name: weights[name] for name in sorted(weights)}
