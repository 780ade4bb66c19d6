"""What transformers calls a plan's options. The reader and the writer both go by this."""

DTYPES = {"bf16": "bfloat16", "f32": "float32"}
SWITCHES = {"torch_compile": ("kernels", "fused"), "use_liger_kernel": ("loss", "chunked")}
"""Of the training arguments, each with the option and the value that it stands for."""
