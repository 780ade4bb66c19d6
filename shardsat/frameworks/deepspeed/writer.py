"""A plan as a DeepSpeed config."""

import json

from shardsat.cost.software import bucket_elements
from shardsat.frameworks import peft
from shardsat.frameworks.deepspeed.keys import NARROW_STATE, OFFLOADS
from shardsat.frameworks.launch import Launch
from shardsat.plans.plan import Plan
from shardsat.step.padding import padded


def _priced_bucket(plan: Plan) -> int:
    """The price sizes it by the weights as they are stored, with their padding."""
    graph = padded(plan.graph, plan.mesh)[0] if plan.options.pad else plan.graph
    return bucket_elements(sum(graph.types[name].elements for name in graph.parameters if name in graph.requires_grad))


def as_json(launch: Launch) -> str:
    recipe, options = launch.recipe, launch.plan.options
    if recipe.recompute == "block":
        launch.note("has no setting for recomputation. Turn it on in the model: model.gradient_checkpointing_enable().")
    if recipe.ep > 1:
        launch.note('gives the experts their own group only in an optimizer that it makes. Add yours as "optimizer".')
    if options.loss == "chunked":
        launch.note("has no setting for a chunked loss. Turn it on in the model, with Liger's kernels for example.")
    if launch.has_unusual_attention:
        launch.note('leaves attention to the model. Load it with attn_implementation="flex_attention", as priced.')
    if options.optimizer == "adam8bit":
        launch.note("has no 8-bit optimizer of its own. Give it that of bitsandbytes, as the key shardsat.optim says.")
    fine_tuning = peft.lora_settings(launch) | peft.quantisation_settings(launch)
    if fine_tuning:
        launch.note("leaves adapters and quantised weights to the model. Their settings are under the key shardsat.")
    bucket = _priced_bucket(launch.plan)
    zero: dict[str, object] = {
        "stage": launch.zero,
        "overlap_comm": bool(options.overlap),
        "reduce_bucket_size": bucket,
    }
    zero |= {key: {"device": "cpu", "pin_memory": True} for kind, key in OFFLOADS.items() if kind in options.offload}
    is_narrow = launch.dtype == "bf16" and not options.master_weights
    sharded_weights = {
        "stage3_param_persistence_threshold": 0,
        "stage3_max_reuse_distance": 0,
        "stage3_max_live_parameters": bucket,
    }
    config = {
        # Under tensor parallelism DeepSpeed checks it against all devices or the replicas, as it was started.
        "train_batch_size": launch.structure.batch if recipe.tp == 1 else None,
        "train_micro_batch_size_per_gpu": launch.micro_batch,
        "gradient_accumulation_steps": launch.microbatches,
        "zero_optimization": zero | (sharded_weights if launch.zero == 3 else {}),
        "tensor_parallel": {"autotp_size": recipe.tp} if recipe.tp > 1 else None,
        "expert_parallel": {"enabled": True, "autoep_size": recipe.ep} if recipe.ep > 1 else None,
        "bf16": {"enabled": launch.dtype == "bf16", **dict.fromkeys(NARROW_STATE * is_narrow, True)},
        "fp16": {"enabled": launch.dtype == "f16"},
        "communication_data_type": "fp32" if options.reduce_dtype == "f32" else None,
        "data_types": {"grad_accum_dtype": "fp32"} if options.reduce_dtype == "f32" else None,
        "zero_allow_untested_optimizer": True if options.optimizer in ("sgd", "adam8bit") and launch.zero else None,
        "optimizer": {"type": "Muon", "params": {}} if options.optimizer == "muon" else None,
        "shardsat": launch.record()
        | fine_tuning
        | ({"optim": "adamw_bnb_8bit"} if options.optimizer == "adam8bit" else {}),
    }
    return json.dumps({key: value for key, value in config.items() if value is not None}, indent=2) + "\n"
