"""Generated cohorts with genotypes, as the folders that a `gwas` job takes."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedq.gwas.genotypes.blocks import pack
from fedq.gwas.genotypes.plink import BED_MAGIC

# Variants x people: copies of the effect allele, or `MISSING`.
Copies = NDArray[np.uint8]
MISSING = 3


def draw(random: np.random.Generator, frequency: NDArray[np.float64], people: int) -> Copies:
    """In Hardy-Weinberg equilibrium."""
    chance = random.integers(1 << 16, size=(frequency.size, people), dtype=np.uint16)
    none, some = (
        (share * 65535).astype(np.uint16) for share in ((1 - frequency) ** 2, 1 - frequency**2)
    )
    return np.add(chance > none[:, None], chance > some[:, None], dtype=np.uint8)


def lose_calls(random: np.random.Generator, copies: Copies, share: float) -> Copies:
    lost = copies.copy()
    lost.flat[random.choice(lost.size, round(share * lost.size), replace=False)] = MISSING
    return lost


def snps(count: int) -> pl.DataFrame:
    """The columns of a .bim file, for SNPs spread over 22 chromosomes."""
    number, each = np.arange(count), -(-count // 22)
    return pl.DataFrame({"chromosome": number // each + 1}).with_columns(
        rsid="rs" + pl.Series(number + 1).cast(pl.String),
        cm=0,
        position=(number % each + 1) * (10**8 // each),
        effect=pl.lit("G"),
        other=pl.lit("A"),
    )


def write_cohorts(
    members: Mapping[Path, Sequence[int] | NDArray[np.intp]],
    samples: pl.DataFrame,
    variants: pl.DataFrame,
    blocks: Iterable[Copies],
) -> None:
    """Gives each folder its members: rows of `samples`, which are the columns of `blocks`."""
    with ExitStack() as stack:
        beds = []
        for folder, rows in members.items():
            folder.mkdir(parents=True, exist_ok=True)
            own = samples[np.asarray(rows)]
            own.write_csv(folder / "samples.tsv", separator="\t", null_value="NA")
            variants.write_csv(folder / "cohort.bim", separator="\t", include_header=False)
            (folder / "cohort.fam").write_text(
                "".join(f"0 {name} 0 0 0 -9\n" for name in own["IID"])
            )
            beds.append((stack.enter_context((folder / "cohort.bed").open("wb")), np.asarray(rows)))
            beds[-1][0].write(BED_MAGIC)
        for block in blocks:
            for bed, columns in beds:
                bed.write(pack(block.take(columns, axis=1)).tobytes())
