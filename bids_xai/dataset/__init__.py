"""BIDS input: scan discovery, validation and phenotype tables."""
