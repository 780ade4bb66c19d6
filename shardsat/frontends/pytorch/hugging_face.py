"""A model from its Hugging Face config alone: no weights and no remote code."""

import inspect
import json
import re
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from shardsat.base.errors import InputError, Notice, suggest
from shardsat.base.extras import in_brief
from shardsat.frontends.pytorch.capture import import_module
from shardsat.frontends.quiet import quiet
from shardsat.frontends.sizes import DEFAULT_SEQ, Sizes
from shardsat.frontends.watch import say
from shardsat.graph.graph import Graph

_DTYPES = {"f64": torch.float64, "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_DEFAULT_IMAGE_SIZE = 224
_DEFAULT_AUDIO_SAMPLES = 160_000
_LAYER_COUNTS = ("num_hidden_layers", "num_decoder_layers", "decoder_layers")
_PREDICTION_LAYER_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
_POSITION_COUNTS = ("max_target_positions", "max_position_embeddings", "n_positions")

# Transformers' tasks in order of preference, each with the dims of its labels.
_TASKS = {
    "SEQ_TO_SEQ_CAUSAL_LM": "tokens",
    "SPEECH_SEQ_2_SEQ": "tokens",
    "MASKED_LM": "tokens",
    "CAUSAL_LM": "tokens",
    "IMAGE_TEXT_TO_TEXT": "tokens",
    "IMAGE_CLASSIFICATION": "examples",
    "CTC": None,
    "AUDIO_CLASSIFICATION": "examples",
    "SEQUENCE_CLASSIFICATION": "examples",
    "TOKEN_CLASSIFICATION": "tokens",
    "QUESTION_ANSWERING": "examples",
}


def from_config(settings: dict[str, Any], sizes: Sizes, rules: Mapping[str, str]) -> Graph:
    if sizes.dtype not in _DTYPES:
        raise InputError(f"transformers cannot build a model in {sizes.dtype}. Choose from: {', '.join(_DTYPES)}.")
    try:
        config = _config_of(settings)
        seq = _resize(config, sizes)
        name, labels = _choose_class(config)
        say(f"building {name}")
        with quiet(), torch.device("meta"):
            model = getattr(transformers, name)._from_config(config, dtype=_DTYPES[sizes.dtype]).train(sizes.train)
            inputs = _example_inputs(model, labels if sizes.train else None, sizes, seq)
    except InputError:
        raise
    except Exception as error:  # A bad config can fail anywhere in transformers, with any type.
        raise InputError(
            f"transformers cannot build a model from it ({in_brief(error)}). Correct the config."
        ) from None
    if config.architectures and name not in config.architectures:
        _note(f"the config names {config.architectures[0]}, and is built as transformers' {name}.")
    if sizes.train and not labels:
        _note(f"{name} is planned without a loss: training starts from a gradient of its first output.")
    _note_prediction_layers(settings, model)
    graph = _imported(model, inputs, rules)
    if _holds_scores(graph):
        _note("transformers has no fused attention for this model, so the plan holds every score in memory.")
    return graph


def _note(message: str) -> None:
    warnings.warn(message, Notice, stacklevel=3)


def _config_of(settings: dict[str, Any]) -> Any:
    if "model_type" not in settings:
        raise InputError("the config has no 'model_type'. Add the key, or give the model as file.py:function.")
    if (kind := str(settings["model_type"])) not in transformers.CONFIG_MAPPING:
        remedy = "Its own code is never run: give the model as file.py:function." if "auto_map" in settings else ""
        raise InputError(
            f"transformers knows no model_type {kind!r}. {remedy or suggest(kind, transformers.CONFIG_MAPPING)}"
        )
    # Other implementations name kernels, which transformers would fetch and run.
    settings = {
        key: value for key, value in settings.items() if "_implementation" not in key or value in ("eager", "sdpa")
    }
    if settings.pop("auto_map", None):
        _note("the config names code of its own, which is never run. The model is transformers' version of it.")
    if quantised := settings.pop("quantization_config", None) or settings.pop("compression_config", None):
        method = quantised.get("quant_method", "some method") if isinstance(quantised, dict) else quantised
        _note(
            f"the checkpoint is quantised ({method}). The plan's weights are in --dtype, but for those of --base-dtype."
        )
    # From a file, since only then does transformers choose the class by all of the keys.
    with tempfile.TemporaryDirectory() as folder, quiet():
        Path(folder, "config.json").write_text(json.dumps(settings))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    if getattr(config, "apply_spec_augment", False):
        config.apply_spec_augment = False
        _note("the random masking of the input's spans, apply_spec_augment, is left out.")
    return config


def _imported(model: Any, inputs: dict[str, Any], rules: Mapping[str, str]) -> Graph:
    """A model of text and images gets one image for each sequence, if its tower can be traced."""
    vision, takes = getattr(model.config, "vision_config", None), inspect.signature(model.forward).parameters
    if vision is not None and "pixel_values" in takes and "pixel_values" not in inputs:
        images = torch.empty(
            len(inputs[model.main_input_name]), *_image_shape(vision), dtype=model.dtype, device="meta"
        )
        try:
            return import_module(model, inputs | {"pixel_values": images}, rules, first_output_only=True)
        except InputError as error:
            _note(f"the plan is for text alone, since the vision tower cannot be imported: {error}")
    return import_module(model, inputs, rules, first_output_only=True)


def _note_prediction_layers(settings: dict[str, Any], model: Any) -> None:
    text = settings["text_config"] if isinstance(settings.get("text_config"), dict) else settings
    key = next((key for key in _PREDICTION_LAYER_COUNTS if isinstance(text.get(key), int) and text[key] > 0), None)
    if key and not any(re.search(r"\b(mtp|nextn)", name) for name, _ in model.named_parameters()):
        _note(
            f"{key} is {text[key]}, but transformers builds no layers that predict further tokens. "
            "Their time and memory are not in the plan."
        )


def _holds_scores(graph: Graph) -> bool:
    shapes = (node.signature.results[0].shape for node in graph.nodes if node.op == "softmax")
    return any(len(shape) > 3 and shape[-1] >= shape[-2] > 1 for shape in shapes)


def _image_shape(vision: Any) -> tuple[int, ...]:
    side = getattr(vision, "image_size", None) or _DEFAULT_IMAGE_SIZE
    return (getattr(vision, "num_channels", 3), *((side, side) if isinstance(side, int) else side))


def _resize(config: Any, sizes: Sizes) -> int:
    """Returns the sequence length."""
    text = config.get_text_config() if config.sub_configs else config
    if sizes.layers:
        counts = [key for key in _LAYER_COUNTS if getattr(text, key, None)]
        if not counts or getattr(text, "depths", None):
            raise InputError(f"a {config.model_type} config has no one number of layers. Edit it, and drop --layers.")
        own = getattr(text, counts[0])
        for key, kinds in list(vars(text).items()):  # Such as the kind of each layer.
            if "layer" in key and isinstance(kinds, list) and len(kinds) == own:
                setattr(text, key, [kinds[layer % own] for layer in range(sizes.layers)])
        for key in counts:
            setattr(text, key, sizes.layers)
        if (built := getattr(text, counts[0])) != sizes.layers:
            raise InputError(f"a {config.model_type} config keeps its {built} layers. Edit it, and drop --layers.")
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
    shapes = {
        "input_ids": (seq,),
        "pixel_values": _image_shape(vision),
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
