"""What the plug-ins of vLLM and SGLang share. The engine creates and loads parameters; we multiply by them."""
