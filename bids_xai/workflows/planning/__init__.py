"""Plan a run before any scan is read. This package does not import torch."""
