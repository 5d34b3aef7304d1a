"""`python -m attnkit.bench`: time the stages, the baselines and, on request, rivals."""
