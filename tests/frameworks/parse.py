"""Gives exports to a real library: `python parse.py LIBRARY FILE`. It writes back what the library made of each."""

import json
import os
import runpy
import shlex
import sys
import tempfile
import typing
import warnings
from pathlib import Path


def megatron(text, devices):
    typing.override = getattr(typing, "override", lambda method: method)  # Its wheel is for Python 3.12.
    os.environ |= {"WORLD_SIZE": str(devices), "CUDA_DEVICE_MAX_CONNECTIONS": "8" if "-fsdp" in text else "1"}
    from megatron.training import arguments

    arguments.get_device_arch_version = lambda: 9
    arguments.torch.cuda.get_device_capability = lambda: (9, 0)
    sys.argv = ["pretrain_gpt.py", *shlex.split(text, comments=True), "--no-rope-fusion"]  # No Transformer Engine.
    args = arguments.validate_args(arguments.parse_args())
    config = arguments.core_transformer_config_from_args(args)
    layout, chunks = config.pipeline_model_parallel_layout, config.virtual_pipeline_model_parallel_size or 1
    ranks = range(config.pipeline_model_parallel_size)
    strategies = ["optim", "optim_grads", "optim_grads_params"]
    by_modules = "selective" if "core_attn" in config.recompute_modules else "cheap"
    return {
        "dp": args.data_parallel_size,
        "tp": config.tensor_model_parallel_size,
        "pp": config.pipeline_model_parallel_size,
        "cp": config.context_parallel_size,
        "ep": config.expert_model_parallel_size,
        "sp": config.sequence_parallel,
        "zero": 1 + strategies.index(args.data_parallel_sharding_strategy)
        if args.use_megatron_fsdp
        else int(args.use_distributed_optimizer),
        "stages": layout
        and [
            sum(each.name == "decoder" for each in layout.layout[rank][turn])
            for turn in range(chunks)
            for rank in ranks
        ],
        "batch": args.global_batch_size,
        "micro_batch": args.micro_batch_size,
        "seq": args.seq_length,
        "recompute": {None: "none", "full": "block", "selective": by_modules}[config.recompute_granularity],
        "tp_overlap": config.tp_comm_overlap,
        "ep_overlap": config.overlap_moe_expert_parallel_comm,
        "dispatcher": config.moe_flex_dispatcher_backend
        if config.moe_token_dispatcher_type == "flex"
        else "all-to-all",
        "ring_attention": config.context_parallel_size > 1 and config.cp_comm_type == "p2p",
        "layers": config.num_layers,
        "hidden": config.hidden_size,
        "heads": config.num_attention_heads,
        "key_heads": config.num_query_groups,
        "feed_forward": config.ffn_hidden_size,
        "recompute_layers": config.recompute_num_layers if config.recompute_method == "block" else None,
        "parameters": megatrons_parameters(args, config),
    }


def megatrons_parameters(args, config):
    """Of the model that it builds on one device, with torch's layers and no storage."""
    import torch
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo", rank=0, world_size=1, store=torch.distributed.HashStore())
        parallel_state.initialize_model_parallel()
        torch.cuda.current_device, torch.cuda.is_current_stream_capturing = lambda: "meta", lambda: False
        plain_init = DotProductAttention.__init__  # It lacks the keywords of latent attention, which add no weights.
        DotProductAttention.__init__ = lambda *own, k_channels=0, v_channels=0, **named: plain_init(*own, **named)
        torch.cuda.Stream = object
        warnings.warn = lambda *_, **__: None  # It passes a keyword of Python 3.12's.
    alone = {f"{kind}_parallel_size": 1 for kind in ("tensor_model", "pipeline_model", "context", "expert_model")}
    alone |= {"expert_tensor_parallel_size": 1, "virtual_pipeline_model_parallel_size": None}
    alone |= {"pipeline_model_parallel_layout": None, "sequence_parallel": False, "recompute_granularity": None}
    alone |= {"moe_token_dispatcher_type": "alltoall", "overlap_moe_expert_parallel_comm": False}
    plain = dict.fromkeys(("moe_grouped_gemm", "persist_layer_norm", "gradient_accumulation_fusion"), False)
    vars(config).update(alone, **plain, perform_initialization=False, use_cpu_initialization=True)
    with torch.device("meta"):
        model = GPTModel(
            config,
            get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization=config.normalization),
            vocab_size=args.vocab_size,
            max_sequence_length=args.max_position_embeddings,
            share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
            position_embedding_type=args.position_embedding_type,
        )
    return sum(each.numel() for each in model.parameters())


def torchtitan(text, devices):
    import torch
    from torch.distributed.pipelining.schedules import get_schedule_class
    from torchtitan.config import ConfigManager
    from torchtitan.distributed import ParallelDims

    if "def planned" in text:
        folder = tempfile.mkdtemp()
        Path(folder, (name := Path(folder).name) + ".py").write_text(text)
        sys.path.insert(0, folder)
        text = f"--module {name} --config planned"
    config = ConfigManager().parse_args(shlex.split(text, comments=True))
    own, training, model = config.parallelism, config.training, config.model_spec.model
    model.update_from_config(config=config)
    dims = ParallelDims.from_config(own, devices)
    schedule = get_schedule_class(own.pipeline_parallel_schedule).__name__.removeprefix("Schedule")
    splitting = {"InterleavedZeroBubble": "zero-bubble", "ZBVZeroBubble": "zb-v", "DualPipeV": "dualpipe-v"}
    parts = own.module_fqns_per_model_part
    with torch.device("meta"):
        built = model.build()
    assert {name for part in parts or () for name in part} <= dict(built.named_modules()).keys()
    return {
        "dp": dims.dp_replicate * dims.dp_shard,
        "tp": dims.tp,
        "pp": dims.pp,
        "cp": dims.cp,
        "sp": own.enable_sequence_parallel,
        "schedule": splitting.get(schedule, "1f1b"),
        "tp_overlap": config.compile.enable_async_tensor_parallel,
        "stages": parts and [sum(name.startswith("layers.") for name in part) for part in parts],
        "batch": training.global_batch_size,
        "micro_batch": own.pipeline_parallel_microbatch_size if dims.pp > 1 else training.local_batch_size,
        "seq": training.seq_len,
        "recompute": "block" if config.activation_checkpoint else "none",
        "layers": len(model.layers),
        "parameters": sum(each.numel() for each in built.parameters()),
    }


def deepspeed(text, devices):
    from deepspeed import comm
    from deepspeed.runtime.config import DeepSpeedConfig

    given = json.loads(text)
    comm.get_rank, comm.get_world_size = lambda *_, **__: 0, lambda *_, **__: devices
    config = DeepSpeedConfig(given)
    tp = config.tensor_parallel_config.autotp_size or 1
    return {
        "dp": config.world_size // tp,
        "tp": tp,
        "zero": int(config.zero_optimization_stage),
        "ep": config.expert_parallel_config.autoep_size,
        "batch": config.train_batch_size // tp,
        "micro_batch": config.train_micro_batch_size_per_gpu,
    }


def transformers(text, devices):
    from transformers import TrainingArguments
    from transformers.distributed import DistributedConfig

    given = json.loads(text)
    config = DistributedConfig(**given["distributed_config"])
    training = TrainingArguments(**given["training_arguments"], use_cpu=True)
    assert config.dp_size * config.tp_size == devices
    return {
        "dp": config.dp_size,
        "tp": config.tp_size,
        "zero": 3 * (config.fsdp_size > 1),
        "ep": config.ep_size,
        "batch": config.dp_size * training.per_device_train_batch_size * training.gradient_accumulation_steps,
        "micro_batch": training.per_device_train_batch_size,
        "recompute": "block" if training.gradient_checkpointing else "none",
    }


def paddle(text, devices):
    """The script ends in a function that makes the model."""
    import paddle
    import paddle.distributed as dist
    from paddle.distributed.auto_parallel.intermediate import parallelize

    Path(script := tempfile.mkstemp(".py")[1]).write_text(text)
    names = runpy.run_path(script)
    with paddle.LazyGuard():
        model = names["make_model"]()
    parallelize.has_parallelized_model = False
    mesh = names["make_mesh"]()
    model, _ = dist.parallelize(model, None, mesh, names["CONFIG"])
    sizes = dict(zip(mesh.dim_names, mesh.shape, strict=True))
    assert len(mesh.process_ids) == devices
    split = {
        name: weight.placements[at].get_dim()
        for name, weight in model.named_parameters()
        if weight.is_dist() and weight.placements[at := weight.process_mesh.dim_names.index("mp")].is_shard()
    }
    ranks = [getattr(layer, "pipeline_stage_index", 0) for layer in model.layers]
    return {
        "dp": sizes["dp"],
        "tp": sizes["mp"],
        "pp": sizes["pp"],
        "stages": [ranks.count(rank) for rank in range(sizes["pp"])] if sizes["pp"] > 1 else None,
        "batch": sizes["dp"] * names["MICRO_BATCH_SIZE"] * names["ACCUMULATE_STEPS"],
        "split": split if sizes["mp"] > 1 else {},
    }


if __name__ == "__main__":
    library, path = globals()[sys.argv[1]], Path(sys.argv[2])
    path.write_text(json.dumps([library(*each) for each in json.loads(path.read_text())]))
