"""Megatron-LM's flags."""
