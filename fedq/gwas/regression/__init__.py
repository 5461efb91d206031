"""A GWAS on genotypes: the `analysis` asks for `steps`, which each site's `model` answers."""
