"""The result shape, argument constraints and cost of each ATen operator, without running it.

A rule takes the operator's arguments under their ATen names, with `TensorInfo` for tensors, and
raises ValueError if they are invalid. torch's meta device cannot replace these rules: it omits the
checks whose absence crashes the CPU kernels, and its first use imports the compiler for seconds.
"""
