"""The settings that both kinds of GWAS job share."""

from typing import Annotated, Literal

from msgspec import Meta

from fedq.settings import Settings


class SharedSettings(Settings, frozen=True, kw_only=True):
    """The base of `MetaTask` and `GwasTask`. `conduct` and `MetaSite` take either."""

    # Each site applies these before it lists its variants.
    min_maf: Annotated[float, Meta(ge=0, le=0.5)] = 0.0
    # A variant's statistics give away its carriers if they are few, so no job can go below 3.
    min_carriers: Annotated[int, Meta(ge=3, le=10**9)] = 3

    match: Literal["position", "rsid"] = "position"
    palindromes: Literal["auto", "strand", "frequency", "drop"] = "auto"

    # For meta-analysis.
    genomic_control: Literal["off", "sites", "result", "both"] = "off"
    random_effects: bool = False
