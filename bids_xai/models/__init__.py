"""Network architectures, model cards and model storage."""
