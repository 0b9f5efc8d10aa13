"""The analysis levels, which compose the other packages into processing steps."""
