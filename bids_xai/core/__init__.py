"""Types shared by all layers. This package imports neither NumPy nor torch."""
