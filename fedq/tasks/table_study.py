"""The aggregator's half of `linear`, `logistic`, `softmax` and `mlp`."""

from collections import Counter
from collections.abc import Generator, Mapping
from dataclasses import replace

import msgspec

from fedq.contract import Outcome, Profile, Question, Start, Study, StudyContext, Weights, decode
from fedq.errors import FedqError, Rejected
from fedq.job import Job, table_task
from fedq.names import name_key
from fedq.tasks.budget import Budget
from fedq.tasks.collinear import Stretch
from fedq.tasks.evaluation import Evaluator
from fedq.tasks.levels import OTHER, level_key, spelling
from fedq.tasks.messages import Description, Preparation, roles
from fedq.tasks.model import parse_model
from fedq.tasks.network import initial_weights
from fedq.tasks.panel import GENOTYPES
from fedq.tasks.polygenic import choose_panel
from fedq.tasks.preparation import Preparer
from fedq.tasks.schema import Column, Schema, column_difference
from fedq.tasks.settings import MAX_LEVELS

# `OTHER` is rare if it is there at all, so it starts unlikely, and noise alone will not raise it.
_OTHER_BIAS = -4.0


def study(context: StudyContext) -> Study:
    job = context.job
    agreed = _majority(job, context.profiles)
    features = next(iter(agreed.values())).features
    samples = {site: context.profiles[site].samples for site in agreed}
    if context.earlier_model is None:
        sites = None if len(agreed) == len(context.profiles) else tuple(agreed)
        preparer = Preparer(job, sites, min(d.revision for d in agreed.values()))
        schema, stretch = yield from _prepare(preparer, agreed, features, samples)
        weights = initial_weights(schema.sizes)
        if schema.link == "softmax":
            weights["bias"][len(schema.labels) :] = _OTHER_BIAS
    else:
        schema, weights = _resume(job, context.earlier_model, features)
        stretch = None
    clip, learning_rate = Budget(job).clip_and_learning_rate(schema, list(samples.values()))
    preparation = Preparation(schema, clip, learning_rate, context.earlier_model is None, stretch)
    return Start(
        weights,
        msgspec.msgpack.encode(preparation),
        metadata=schema.metadata(),
        evaluator=Evaluator(job, schema, tuple(agreed)) if job.evaluation.holdout else None,
    )


def _majority(job: Job, profiles: Mapping[str, Profile]) -> dict[str, Description]:
    """The sites that have the commonest set of columns."""
    described = {site: _description(profiles[site]) for site in sorted(profiles)}
    (usual, count), *others = Counter(d.features for d in described.values()).most_common()
    if count < job.groups.min_size or (others and others[0][1] == count):
        odd = [
            f"{site} {column_difference(description.features, usual)}"
            for site, description in described.items()
            if description.features != usual
        ]
        like = ", ".join(site for site in described if described[site].features == usual)
        raise FedqError(
            f"The sites' columns differ. Compared with {like}: {'; '.join(odd)}.",
            "Give them the same columns, or name the shared ones in task.features.",
        )
    return {site: d for site, d in described.items() if d.features == usual}


def _description(profile: Profile) -> Description:
    try:
        return decode(profile.description, Description)
    except Rejected:
        return Description(())


def _prepare(
    preparer: Preparer,
    agreed: Mapping[str, Description],
    features: tuple[str, ...],
    samples: Mapping[str, int],
) -> Generator[Question, Outcome, tuple[Schema, Stretch | None]]:
    job = preparer.job
    task = table_task(job)
    offers = Counter(column for description in agreed.values() for column in set(description.known))
    known = {column.name: column for column, count in offers.items() if count > len(agreed) / 2}
    panel = None
    if GENOTYPES in features:
        panel = yield from choose_panel(preparer, samples)
        preparer = replace(preparer, noised_questions=preparer.noised_questions - 1)
    elif preparer.revision >= 2 and _can_stretch(job):
        preparer = replace(preparer, stretchable_samples=list(samples.values()))
    columns, stretch = yield from preparer.summarise(roles(task, features), known)
    target = _target(job, columns)
    if preparer.revision >= 2 and job.private and job.kind != "logistic":
        target = _with_other(target)
    inputs = tuple(columns[name] for name in features if name != GENOTYPES)
    # Unpenalised, a network learns a small table by heart.
    l2 = 4 / sum(samples.values()) if task.hidden_layers else 0.0
    schema = Schema(job.kind, target, inputs, task.hidden_layers, panel, l2)
    schema.check_size()
    return schema, stretch


def _can_stretch(job: Job) -> bool:
    """A penalty or a step size is meant for the weights as they are."""
    asked = job.training
    prescribed = asked.l1 or asked.l2 or asked.proximal or asked.learning_rate
    return job.private and not (prescribed or table_task(job).hidden_layers)


def _target(job: Job, columns: Mapping[str, Column]) -> Column:
    task = table_task(job)
    name, stated = name_key(task.target), tuple(map(spelling, task.stated_labels))
    if not task.classifies:
        return columns[name]
    binary = job.kind == "logistic"
    labels = stated or columns[name].levels or ()
    distinct = len({level_key(label, binary) for label in labels})
    if distinct < max(len(labels), 2) or (binary and distinct > 2):
        raise FedqError(
            f"A {job.kind} model needs {'two' if binary else 'at least two'} different labels, "
            f"but `{name}` has these: {', '.join(labels)}.",
            "Check task.target and task.labels, and that every site codes the labels alike.",
        )
    return Column(name, levels=labels) if stated else columns[name]


def _with_other(target: Column) -> Column:
    """A site cannot say that its label was missed without giving its patients away."""
    if target.levels is None or not target.noised:
        return target
    named = [label for label in target.levels if label != OTHER][: MAX_LEVELS - 1]
    return Column(target.name, levels=(*named, OTHER), noised=True)


def _resume(job: Job, earlier: bytes, features: tuple[str, ...]) -> tuple[Schema, Weights]:
    """An earlier model's weights make sense only under its own scaling and levels."""
    model = parse_model(earlier, "The earlier model")
    schema, task = model.schema, table_task(job)
    if not schema.describes(task):
        raise FedqError(
            f"The earlier model is a {schema.kind} model of `{schema.target.name}`"
            + (f" with hidden = {list(schema.hidden)}" if schema.hidden else "")
            + ", and this job asks for another.",
            "Give the job the same [task], or start afresh.",
        )
    if odd := column_difference(schema.feature_names, features):
        raise FedqError(
            f"Compared with the sites' columns, the earlier model {odd}.",
            "Name its columns in task.features, or start afresh.",
        )
    if not schema.has_labels_of(task):
        raise FedqError("The earlier model has other labels.", "Leave out task.labels.")
    return schema, model.weights
