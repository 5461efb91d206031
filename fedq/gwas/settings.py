"""The `[task]` table of a GWAS job."""

from typing import Literal

from fedq.settings import Settings


class MetaTask(Settings, frozen=True, tag_field="kind", tag="gwas-meta"):
    pass


class GwasTask(Settings, frozen=True, tag_field="kind", tag="gwas"):
    trait: str
    model: Literal["linear", "logistic"] = "linear"
    covariates: tuple[str, ...] = ()
    method: Literal["pooled", "meta"] = "pooled"
