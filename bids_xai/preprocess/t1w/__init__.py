"""Preprocessing of T1w scans."""
