"""Evaluation of a model and its maps: metrics, confidence intervals and map quality."""
