"""Makes a site's folder for each HapMap 3 population: python split_hapmap.py SOURCE OUT

SOURCE holds hm3.bed, hm3.bim, hm3.fam, pops.tsv (IID, POP) and pheno_simulated.tsv (IID, Q).
A site uses only the people in its own samples.tsv, so all can link to one genotype set.
"""

import sys
from pathlib import Path

from fedq.tables import read_table

source, out = (Path(argument).resolve() for argument in sys.argv[1:])
populations, traits = read_table(source / "pops.tsv"), read_table(source / "pheno_simulated.tsv")
trait = dict(zip(traits.text("IID"), traits.text("Q"), strict=True))
rows = {}
for person, population in zip(populations.text("IID"), populations.text("POP"), strict=True):
    rows.setdefault(population, []).append(f"{person}\t{trait[person] or ''}\n")
for population, lines in rows.items():
    folder = out / population
    folder.mkdir(parents=True)
    (folder / "samples.tsv").write_text("IID\tQ\n" + "".join(lines))
    for name in ("hm3.bed", "hm3.bim", "hm3.fam"):
        (folder / name).symlink_to(source / name)
