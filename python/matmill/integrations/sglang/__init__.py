"""`sglang serve MODEL --quantization matmill`."""
