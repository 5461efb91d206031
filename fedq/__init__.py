"""Asynchronous federated learning and GWAS under secure aggregation."""
