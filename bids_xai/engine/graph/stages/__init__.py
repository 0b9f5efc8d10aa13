"""The steps of a plan, each of which propagates windows of differences."""
