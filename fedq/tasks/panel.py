"""The variants of a polygenic model, and what sites and the study say about them."""

from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta

from fedq.tasks.network import Floats

# Stands for all the variants in a list of features. No column can have it: names are folded.
GENOTYPES = "GENOTYPES"
LIST_VARIANTS, EXACT_COPIES, NOISED_COPIES = "variants", "exact copies", "noised copies"
MAX_VARIANTS = 1_000_000

_Keys = Annotated[tuple[Annotated[int, Meta(ge=0)], ...], Meta(max_length=MAX_VARIANTS)]
_Words = tuple[Annotated[str, Meta(pattern=r"^[!-~]{1,1000}\Z")], ...]
_LEAST_DEVIATION = 0.3  # That of a 5% allele. Rarer ones are not magnified further.


class Listing(msgspec.Struct, frozen=True):
    """Keys are `fedq.gwas.variants`'s, alike for either order of the alleles and either strand."""

    keys: _Keys
    names: _Words
    # The allele whose copies are counted.
    alleles: _Words

    def __post_init__(self) -> None:
        if not len(self.keys) == len(self.names) == len(self.alleles):
            raise ValueError("the lists differ in length")


class Panel(Listing, frozen=True):
    """A variant's input is (copies − mean) / its scale, and 0 where the call is missing."""

    means: tuple[Annotated[float, Meta(ge=0, le=2)], ...]
    # Inputs are standardised and then divided by this, so that together the variants take the
    # same step size as a covariate. Penalties apply to the standardised ones.
    divisor: Annotated[float, Meta(ge=1, le=1e6)]
    # The L2 penalty that suits the variants, for a job that sets none.
    ridge: Annotated[float, Meta(ge=0, le=1e9)]

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.means) != len(self.keys):
            raise ValueError("the lists differ in length")

    @property
    def scales(self) -> Floats:
        means = np.array(self.means)
        scales: Floats = np.sqrt(means * (1 - means / 2)).clip(_LEAST_DEVIATION) * self.divisor
        return scales


class CopiesAsked(msgspec.Struct, frozen=True):
    keys: _Keys
