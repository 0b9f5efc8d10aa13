"""Preprocessing of diffusion series."""
