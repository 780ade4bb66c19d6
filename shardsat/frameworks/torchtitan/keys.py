"""What torchtitan calls the parts of a recipe. The reader and the writer both go by this."""

DEGREES = {
    "tp": "tensor_parallel_degree",
    "cp": "context_parallel_degree",
    "ep": "expert_parallel_degree",
    "pp": "pipeline_parallel_degree",
}
"""In the section `parallelism`."""
DTYPES = {"bf16": "bfloat16", "f32": "float32"}
SCHEDULES = {"1f1b": "1F1B", "zero-bubble": "InterleavedZeroBubble", "zb-v": "ZBVZeroBubble", "dualpipe-v": "DualPipeV"}
INTERLEAVED = "Interleaved1F1B"
