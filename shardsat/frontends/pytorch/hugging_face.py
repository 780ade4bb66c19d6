"""A model from its Hugging Face config alone: no weights and no remote code."""

import inspect
from collections.abc import Mapping
from typing import Any

import huggingface_hub
import torch
import transformers
from transformers.models.auto import modeling_auto

from shardsat.base.errors import InputError, suggest
from shardsat.base.extras import in_brief
from shardsat.base.files import convert, read_json
from shardsat.frontends.pytorch.capture import import_module, quiet
from shardsat.frontends.sizes import DEFAULT_SEQ, Sizes
from shardsat.graph.graph import Graph

_DTYPES = {"f64": torch.float64, "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_DEFAULT_IMAGE_SIZE = 224
_DEFAULT_AUDIO_SAMPLES = 160_000
_LAYER_COUNTS = ("num_hidden_layers", "num_decoder_layers", "decoder_layers")
_POSITION_COUNTS = ("max_target_positions", "max_position_embeddings", "n_positions")

# Transformers' tasks in order of preference, each with the dims of its labels.
_TASKS = {
    "SEQ_TO_SEQ_CAUSAL_LM": "tokens",
    "SPEECH_SEQ_2_SEQ": "tokens",
    "MASKED_LM": "tokens",
    "CAUSAL_LM": "tokens",
    "IMAGE_TEXT_TO_TEXT": "tokens",
    "IMAGE_CLASSIFICATION": "examples",
    "AUDIO_CLASSIFICATION": "examples",
    "SEQUENCE_CLASSIFICATION": "examples",
    "TOKEN_CLASSIFICATION": "tokens",
    "QUESTION_ANSWERING": "examples",
}


def fetch_config(name: str) -> dict[str, Any]:
    """`name` may end in `@revision`."""
    repository, _, revision = name.partition("@")
    try:
        with quiet():
            path = huggingface_hub.hf_hub_download(repository, "config.json", revision=revision or None)
    except Exception as error:  # The hub's client raises its own errors, and those of the network below it.
        raise InputError(
            f"cannot fetch its config.json ({in_brief(error)}). Check the name, log in for a gated model, "
            "or give the path of a local copy."
        ) from None
    return convert(read_json(path), dict[str, Any])


def from_config(settings: dict[str, Any], sizes: Sizes, rules: Mapping[str, str]) -> Graph:
    if sizes.dtype not in _DTYPES:
        raise InputError(f"transformers cannot build a model in {sizes.dtype}. Choose from: {', '.join(_DTYPES)}.")
    kind = str(settings.get("model_type"))
    if kind not in transformers.CONFIG_MAPPING:
        remedy = "Its own code is never run: give the model as file.py:function." if "auto_map" in settings else ""
        raise InputError(
            f"transformers knows no model_type {kind!r}. {remedy or suggest(kind, transformers.CONFIG_MAPPING)}"
        )
    # These name kernels, which transformers would fetch and run.
    settings = {
        key: value for key, value in settings.items() if "_implementation" not in key or value in ("eager", "sdpa")
    }
    try:
        with quiet():
            config = transformers.AutoConfig.for_model(**settings)
        seq = _resize(config, sizes)
        name, labels = _choose_class(config)
        with quiet(), torch.device("meta"):
            model = getattr(transformers, name)._from_config(config, dtype=_DTYPES[sizes.dtype])
            inputs = _example_inputs(model, labels if sizes.train else None, sizes, seq)
    except InputError:
        raise
    except Exception as error:  # A bad config can fail anywhere in transformers, with any type.
        raise InputError(
            f"transformers cannot build a model from it ({in_brief(error)}). Correct the config."
        ) from None
    return import_module(model.train(sizes.train), inputs, rules, first_output_only=True)


def _resize(config: Any, sizes: Sizes) -> int:
    """Returns the sequence length."""
    text = config.get_text_config() if config.sub_configs else config
    if sizes.layers:
        counts = [key for key in _LAYER_COUNTS if getattr(text, key, None)]
        if not counts or getattr(text, "depths", None):
            raise InputError(f"a {config.model_type} config has no one number of layers. Edit it, and drop --layers.")
        for key in ("layer_types", "mlp_layer_types"):
            if kinds := vars(text).get(key):
                setattr(text, key, [kinds[layer % len(kinds)] for layer in range(sizes.layers)])
        for key in counts:
            setattr(text, key, sizes.layers)
    for key in _POSITION_COUNTS:
        if (positions := getattr(text, key, None) or 0) > 0:
            seq = sizes.sequence(positions)
            setattr(text, key, max(seq, positions))
            return seq
    return sizes.seq or DEFAULT_SEQ


def _choose_class(config: Any) -> tuple[str, str | None]:
    """The class that the config names, or else that of its likeliest task; and the dims of that task's labels."""
    classes: dict[str, str | None] = {}
    for task, labels in _TASKS.items():
        names = getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").get(config.model_type, ())
        if task != "MASKED_LM" or not getattr(config, "is_decoder", False):
            classes |= {name: labels for name in ([names] if isinstance(names, str) else names) if name not in classes}
    bare = modeling_auto.MODEL_MAPPING_NAMES.get(config.model_type, ())
    classes |= {name: None for name in ([bare] if isinstance(bare, str) else bare) if name not in classes}
    if not classes:
        raise InputError(f"transformers has no model class for {config.model_type!r}. Give it as file.py:function.")
    name = next((name for name in config.architectures or () if name in classes), next(iter(classes)))
    return name, classes[name]


def _example_inputs(model: Any, labels: str | None, sizes: Sizes, seq: int) -> dict[str, Any]:
    """No attention mask is given: sequences are taken to be full."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", config)
    side = getattr(vision, "image_size", None) or _DEFAULT_IMAGE_SIZE
    shapes = {
        "input_ids": (seq,),
        "pixel_values": (getattr(vision, "num_channels", 3), *((side, side) if isinstance(side, int) else side)),
        "input_features": (getattr(config, "num_mel_bins", 80), 2 * getattr(config, "max_source_positions", seq)),
        "input_values": (sizes.seq or _DEFAULT_AUDIO_SAMPLES,),
    }
    if model.main_input_name not in shapes:
        raise InputError(f"no example is known for the input {model.main_input_name!r}. Give it as file.py:function.")
    names = [model.main_input_name]
    if labels is None and vision is not config and "return_loss" in takes:  # Two towers, which need both their inputs.
        names = ["input_ids", "pixel_values"]
    inputs = {
        name: torch.zeros(sizes.batch, *shapes[name], dtype=torch.long if name == "input_ids" else model.dtype)
        for name in names
    }
    tokens, examples = torch.zeros(sizes.batch, seq, dtype=torch.long), torch.zeros(sizes.batch, dtype=torch.long)
    if labels and "start_positions" in takes:
        return inputs | {"start_positions": examples, "end_positions": examples}
    if labels:
        return inputs | {"labels": tokens if labels == "tokens" else examples}
    return inputs | ({"decoder_input_ids": tokens} if config.is_encoder_decoder else {})
