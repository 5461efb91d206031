"""The `[task]` table of either kind of GWAS job."""

from typing import Annotated, Literal

from msgspec import Meta

from fedq.errors import FedqError
from fedq.settings import Settings

MAX_COVARIATES = 100

Share = Annotated[float, Meta(ge=0, le=1)]
Columns = Annotated[tuple[str, ...], Meta(max_length=MAX_COVARIATES)]


class SharedSettings(Settings, frozen=True, kw_only=True):
    """The base of `MetaTask` and `GwasTask`. `conduct` and `MetaSite` take either."""

    # Each site applies these before it lists its variants.
    min_maf: Annotated[float, Meta(ge=0, le=0.5)] = 0.0
    min_info: Share = 0.0
    # A variant's statistics give away its carriers if they are few, so no job can go below 3.
    min_carriers: Annotated[int, Meta(ge=3, le=10**9)] = 3

    match: Literal["position", "rsid"] = "position"
    palindromes: Literal["auto", "strand", "frequency", "drop"] = "auto"

    # For meta-analysis.
    genomic_control: Literal["off", "sites", "result", "both"] = "off"
    random_effects: bool = False


class MetaTask(SharedSettings, frozen=True, tag_field="kind", tag="gwas-meta"):
    pass


class GwasTask(SharedSettings, frozen=True, tag_field="kind", tag="gwas"):
    trait: str
    model: Literal["linear", "logistic"] = "linear"
    method: Literal["pooled", "meta"] = "pooled"

    # Every site has these, and under "pooled" they share one coefficient each.
    covariates: Columns = ()
    # Each site that has one of these fits it for itself.
    site_covariates: Columns = ()
    # Columns of numbers that are labels, such as batches. Columns of text always are.
    categorical: Columns = ()
    # Joint ancestry components, and the most variants that they are found from.
    pcs: Annotated[int, Meta(ge=0, le=40)] = 0
    pc_variants: Annotated[int, Meta(ge=100, le=200_000)] = 20_000

    # Filters, which each site applies to its own people.
    max_missing: Annotated[float, Meta(ge=0, le=0.5)] = 0.1
    min_hwe_p: Share = 0.0

    # How the files are coded.
    case: str | float | None = None
    missing: str | float | None = None
    male_x: Literal["0/2", "0/1"] = "0/2"

    # Logistic: a variant whose score test gives a smaller p is fitted in full.
    refit_below: Share = 0.01

    def __post_init__(self) -> None:
        named = [self.trait, *self.covariates, *self.site_covariates]
        folded = [name.casefold() for name in named]
        if twice := [name for name in named if folded.count(name.casefold()) > 1]:
            raise FedqError(
                f"task: the column `{twice[0]}` is named twice.",
                "Name it in one of trait, covariates and site_covariates.",
            )
        if stray := [name for name in self.categorical if name not in named[1:]]:
            raise FedqError(
                f"task.categorical: `{stray[0]}` is not a covariate.",
                "Add it to covariates or site_covariates.",
            )
        if self.method == "pooled" and (self.random_effects or self.genomic_control != "off"):
            raise FedqError(
                "task.random_effects and task.genomic_control belong to meta-analysis.",
                'Set method = "meta", or remove them.',
            )
        if self.case is not None and self.model != "logistic":
            raise FedqError(
                "task.case is set, but a linear model has no cases.", 'Set model = "logistic".'
            )
