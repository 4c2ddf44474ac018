"""`vllm serve MODEL --quantization matmill`. vLLM creates and loads each layer's parameters; we multiply by them."""
