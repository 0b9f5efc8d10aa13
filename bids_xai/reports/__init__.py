"""Renders stored results as HTML reports. This package computes no new result."""
