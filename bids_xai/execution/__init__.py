"""Run jobs in local worker processes or on a cluster."""
