"""The per-scan steps (preprocess, segment, predict, explain) and the participant report."""
