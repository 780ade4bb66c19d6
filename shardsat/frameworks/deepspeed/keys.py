"""What DeepSpeed calls a plan's options. The reader and the writer both go by this."""

OFFLOADS = {"optimizer": "offload_optimizer", "parameters": "offload_param"}
NARROW_STATE = ("bf16_master_weights_and_grads", "bf16_optimizer_states")
"""Both together leave nothing in 32 bits."""
