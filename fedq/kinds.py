"""From a job's `task.kind` to its two halves. Each kind is imported only when it is used."""

from importlib import import_module

from fedq.contract import Participant, SiteContext, Study, StudyContext

# Each kind's modules, with its `participant(SiteContext)` and its `study(StudyContext)`.
_TABLE = ("fedq.tasks.table_site", "fedq.tasks.table_study")
MODULES = {
    "linear": _TABLE,
    "logistic": _TABLE,
    "softmax": _TABLE,
    "mlp": _TABLE,
    "custom": ("fedq.tasks.custom", "fedq.tasks.custom"),
    "gwas-meta": ("fedq.gwas.meta.site", "fedq.gwas.meta.study"),
    "gwas": ("fedq.gwas.regression.site", "fedq.gwas.regression.study"),
}
KINDS = tuple(MODULES)


def open_participant(context: SiteContext) -> Participant:
    participant: Participant = import_module(MODULES[context.job.kind][0]).participant(context)
    return participant


def open_study(context: StudyContext) -> Study:
    study: Study = import_module(MODULES[context.job.kind][1]).study(context)
    return study
