"""Federated genome-wide association studies. Each kind of job has a `site` and a `study`.

gwas-meta:  sumstats            → variants → census → meta       → results
gwas:       genotypes + samples → variants → census → regression → results
"""
