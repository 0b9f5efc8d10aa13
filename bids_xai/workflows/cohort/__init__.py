"""The group-level steps: training, evaluation, map quality and model comparison."""
