"""A plan as torchtitan's flags, or as one of its config functions."""

import itertools
from typing import Any

from shardsat.base.errors import InputError
from shardsat.frameworks.launch import Launch
from shardsat.frameworks.shell import Flags, flags_text, launch_script
from shardsat.frameworks.torchtitan.keys import DEGREES, DTYPES, INTERLEAVED, SCHEDULES
from shardsat.step.transformer.parts import Attention, Layer, Mlp, Transformer

_SIZES = ("layers", "hidden", "heads", "key_heads", "head_width", "feed_forward", "vocabulary")
# Its own configs, by those sizes.
_CONFIGS: dict[tuple[int | None, ...], str] = {
    (32, 4096, 32, 8, 128, 14_336, 128_256): "llama3_8b",
    (80, 8192, 64, 8, 128, 28_672, 128_256): "llama3_70b",
}
_CONVERTERS = {
    "fp8": ("Float8LinearConverter", "filter_fqns=['lm_head']"),
    "mxfp8": ("MXFP8LinearConverter", "fqns=['layers']"),
}
"""By precision, with the argument that keeps it to the layers."""
_ADVICE = "Add your data, tokenizer and learning rate."


def as_flags(launch: Launch) -> str:
    return flags_text(launch, _flags(launch), _ADVICE)


def as_shell(launch: Launch) -> str:
    return launch_script(launch, _flags(launch), _ADVICE, "-m torchtitan.train", "")


def _is_like_llama(model: Transformer | None) -> bool:
    if not model or not model.norm.is_rms or model.norm.adds_one or model.positions or model.dropout:
        return False
    (heads, key_heads, width, *_), mlp = model.attention, Mlp(model.mlps[0].width, "silu", gated=True)
    plain = Layer(Attention(heads, key_heads, width, rotated=width), mlp)
    return heads * width == model.hidden and set(model.layers) == {plain}


def _flags(launch: Launch) -> Flags:
    if (precision := launch.plan.options.precision) in _CONVERTERS:
        raise InputError(f"torchtitan has no flag for products in {precision}. Export with --format python.")
    model = launch.model
    sizes = model.sizes() if model and _is_like_llama(model) and not model.tied else {}
    config = _CONFIGS.get(tuple(sizes.get(name) for name in _SIZES))
    if config is None:
        writes = " Or export with --format python, which writes one." * _is_like_llama(model)
        launch.note(f"has no config with this model's sizes. Put yours in place of MODULE and CONFIG.{writes}")
    flags: dict[str, object] = {"--module": "llama3" if config else "MODULE", "--config": config or "CONFIG"}
    for section, settings in _settings(launch).items():
        for name, value in settings.items():
            if isinstance(value, bool):
                flags[f"--{section}.{'' if value else 'no_'}{name}"] = True
            else:
                flags[f"--{section}.{name}"] = list(map(",".join, value)) if isinstance(value, list) else value
    return flags | {f"activation-checkpoint:{'full' if launch.recipe.recompute == 'block' else 'none'}": True}


def _settings(launch: Launch) -> dict[str, dict[str, Any]]:
    recipe, has_pipeline = launch.recipe, launch.recipe.pp > 1
    shards = max(1, launch.shards // recipe.cp)
    parallelism = {
        "data_parallel_replicate_degree": recipe.dp // shards,
        "data_parallel_shard_degree": shards,
        "fsdp_reshard_after_forward": "always" if launch.zero == 3 else "never",
        "enable_sequence_parallel": recipe.sp,
        **{name: getattr(recipe, key) for key, name in DEGREES.items()},
    }
    is_plain = not recipe.pipeline(launch.structure.batch).splits_backward
    pipeline = {
        "pipeline_parallel_schedule": INTERLEAVED
        if is_plain and recipe.interleave > 1
        else SCHEDULES[launch.plan.options.schedule],
        "pipeline_parallel_microbatch_size": launch.micro_batch,
        "module_fqns_per_model_part": _parts(recipe.stages or (0,)),
    }
    training = {
        "seq_len": launch.structure.seq,
        "global_batch_size": launch.structure.batch,
        "local_batch_size": launch.micro_batch * (launch.microbatches if has_pipeline else 1),
        "mixed_precision_param": DTYPES[launch.dtype],
        **({"disable_cuda_graphs": True} if has_pipeline or recipe.ep > 1 else {}),
    }
    compiling = {"enable": launch.plan.options.kernels == "fused"}
    compiling |= {"enable_async_tensor_parallel": True} if recipe.tp_overlap else {}
    return {"training": training, "parallelism": parallelism | (pipeline if has_pipeline else {}), "compile": compiling}


def _parts(stages: tuple[int, ...]) -> list[list[str]]:
    borders = itertools.pairwise(itertools.accumulate(stages, initial=0))
    parts = [[f"layers.{layer}" for layer in range(*span)] for span in borders]
    parts[0].insert(0, "tok_embeddings")
    parts[-1] += ["norm", "lm_head"]
    return parts


def as_python(launch: Launch) -> str:
    has_model = _is_like_llama(model := launch.model)
    usage = "Run it with --module THIS_FILE --config planned." if has_model else "Pass your config through with_plan."
    converter, scope = _CONVERTERS.get(str(launch.plan.options.precision), ("", ""))
    converting = [
        f"    converter = {converter}.Config({scope}, model_compile_enabled=config.compile.enable)",
        "    config.model_spec.model = converter.build().convert(config.model_spec.model)",
    ]
    lines = [
        *(f"# {line}" for line in (*launch.description(), usage, _ADVICE)),
        f"from torchtitan.components.quantization import {converter}" * bool(converter),
        "from torchtitan.distributed.activation_checkpoint import FullAC" * (launch.recipe.recompute == "block"),
        *["from torchtitan.models import llama3", "from torchtitan.models.llama3.config_registry import llama3_8b"]
        * has_model,
        "\n\ndef with_plan(config):",
        *(
            f"    config.{section}.{name} = {value!a}"
            for section, settings in _settings(launch).items()
            for name, value in settings.items()
        ),
        f"    config.activation_checkpoint = {'FullAC.Config()' if launch.recipe.recompute == 'block' else None}",
        *converting * bool(converter),
        "    return config",
        _LLAMA.format(**model.sizes(), tied=model.tied, seq=launch.structure.seq) if model and has_model else "",
    ]
    return "\n".join(filter(None, lines)) + "\n"


_LLAMA = """

def planned():
    config = llama3_8b()
    model, hidden, vocabulary = config.model_spec.model, {hidden}, {vocabulary}
    model.dim = model.norm.normalized_shape = model.tok_embeddings.embedding_dim = model.lm_head.in_features = hidden
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = vocabulary
    model.lm_head.param_init = llama3._output_linear_init(hidden)
    model.enable_weight_tying = {tied}
    model.layers = llama3._build_llama3_layers(
        n_layers={layers},
        dim=hidden,
        n_heads={heads},
        n_kv_heads={key_heads},
        hidden_dim={feed_forward},
        rope=llama3.ComplexRoPE.Config(dim={head_width}, max_seq_len={seq}, theta=500000),
        attn_backend="flex",
    )
    config.loss.loss_fn.global_vocab_size = vocabulary
    return with_plan(config)"""
