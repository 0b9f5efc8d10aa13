"""Tracing: the graph of ATen operators, and the plan that divides it into stages."""
