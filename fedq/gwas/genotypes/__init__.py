"""Reading genotypes: `sets` opens a folder, and gives `blocks` from `plink` or `vcf`."""
