"""The library as Python calls it: its ABI, the layouts of matrices, and checked calls."""
