"""Attribution methods. They take and return tensors, and read no files."""
