"""The `[task]` table of a GWAS job."""

from typing import Annotated

from msgspec import Meta

from fedq.gwas.filters import SharedSettings
from fedq.gwas.regression_settings import GwasTask

__all__ = ["GwasTask", "MetaTask"]


class MetaTask(SharedSettings, frozen=True, tag_field="kind", tag="gwas-meta"):
    min_info: Annotated[float, Meta(ge=0, le=1)] = 0.0
