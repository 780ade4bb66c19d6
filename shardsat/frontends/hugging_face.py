"""A causal language model from its Hugging Face config alone: no weights, no download and no remote code."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from transformers import masking_utils

from shardsat.errors import InputError, suggest
from shardsat.extras import in_brief
from shardsat.frontends.sizes import DEFAULT_SEQ, Sizes
from shardsat.frontends.torch_export import import_module
from shardsat.graph.graph import Graph

_DTYPES = {"f64": torch.float64, "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def from_config(settings: dict[str, Any], sizes: Sizes) -> Graph:
    if sizes.dtype not in _DTYPES:
        raise InputError(f"transformers cannot build a model in {sizes.dtype}. Choose from: {', '.join(_DTYPES)}.")
    with _quiet():
        model, seq = _empty_model(settings, sizes)
        names = ("input_ids", "labels") if sizes.train else ("input_ids",)
        inputs = {name: torch.zeros(sizes.batch, seq, dtype=torch.long, device="meta") for name in names}
        with _unpacked_sequences():
            return import_module(model, inputs, first_output_only=True)


def _empty_model(settings: dict[str, Any], sizes: Sizes) -> tuple[Any, int]:
    kind = str(settings.get("model_type"))
    if kind not in transformers.CONFIG_MAPPING:
        raise InputError(f"transformers knows no model_type {kind!r}. {suggest(kind, transformers.CONFIG_MAPPING)}")
    try:
        config = transformers.AutoConfig.for_model(**settings)
        config.use_cache = False
        if sizes.layers:
            config.num_hidden_layers = sizes.layers
            if kinds := getattr(config, "layer_types", None):
                config.layer_types = [kinds[layer % len(kinds)] for layer in range(sizes.layers)]
        positions = getattr(config, "max_position_embeddings", None)
        seq = sizes.sequence(positions) if positions else sizes.seq or DEFAULT_SEQ
        if positions and seq > positions:
            config.max_position_embeddings = seq
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=_DTYPES[sizes.dtype], trust_remote_code=False
            )
    except Exception as error:  # A bad config can fail anywhere in transformers, with any type.
        raise InputError(
            f"transformers cannot build a causal language model from it ({in_brief(error)}). Correct the config."
        ) from None
    return model.train(sizes.train), seq


@contextlib.contextmanager
def _unpacked_sequences() -> Iterator[None]:
    """Make attention take the path that it takes in training: a causal flag, and keys with their own few heads.

    While being exported, transformers otherwise builds a dense mask and repeats the keys, to be safe for any input.
    """
    answers = {"find_packed_sequence_indices": None, "is_torchdynamo_exporting": False}
    with contextlib.ExitStack() as patches:
        for function, answer in answers.items():
            patches.enter_context(mock.patch.object(masking_utils, function, return_value=answer, create=True))
        yield


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
