"""Segmentation of T1w scans, regional volumes and their normative model."""
