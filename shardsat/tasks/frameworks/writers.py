"""The forms in which each framework's settings are written. The first is the default."""

from collections.abc import Callable

from shardsat.tasks.frameworks import deepspeed, hugging_face, megatron, paddle, torchtitan
from shardsat.tasks.frameworks.launch import Launch

WRITERS: dict[str, dict[str, Callable[[Launch], str]]] = {
    "megatron": {"flags": megatron.as_flags, "shell": megatron.as_shell},
    "torchtitan": {"flags": torchtitan.as_flags, "shell": torchtitan.as_shell, "python": torchtitan.as_python},
    "deepspeed": {"json": deepspeed.as_json},
    "transformers": {"json": hugging_face.as_json},
    "paddle-parallelize": {"python": paddle.as_python},
}
