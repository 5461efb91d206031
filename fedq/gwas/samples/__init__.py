"""Whom a site analyses, with their trait and covariates. `cohort` puts it together."""
