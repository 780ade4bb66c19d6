"""The forms in which each framework's settings are written. The first is the default."""

from collections.abc import Callable

from shardsat.frameworks.deepspeed import writer as deepspeed
from shardsat.frameworks.launch import Launch
from shardsat.frameworks.megatron import writer as megatron
from shardsat.frameworks.paddle import writer as paddle
from shardsat.frameworks.torchtitan import writer as torchtitan
from shardsat.frameworks.transformers import writer as transformers

WRITERS: dict[str, dict[str, Callable[[Launch], str]]] = {
    "megatron": {"flags": megatron.as_flags, "shell": megatron.as_shell},
    "torchtitan": {"flags": torchtitan.as_flags, "shell": torchtitan.as_shell, "python": torchtitan.as_python},
    "deepspeed": {"json": deepspeed.as_json},
    "transformers": {"json": transformers.as_json},
    "paddle-parallelize": {"python": paddle.as_python},
}
