"""Simulated cohorts with a known ground truth, for the demo."""
