"""A plan as the arguments of transformers' `DistributedConfig`, `from_pretrained` and `TrainingArguments`."""

import json
import re
from collections import Counter

from shardsat.frameworks import peft
from shardsat.frameworks.launch import Launch
from shardsat.frameworks.transformers.keys import DTYPES, SWITCHES
from shardsat.recipes.targets import has_class_plan
from shardsat.step.adapters import adapter_named, module_of

_IN_A_STACK = re.compile(r"(.+?)\.\d+\.")


def as_json(launch: Launch) -> str:
    recipe, options = launch.recipe, launch.plan.options
    degrees = {"dp_replicate_size": recipe.dp // launch.shards, "fsdp_size": launch.shards, "tp_size": recipe.tp}
    degrees |= {"ep_size": recipe.ep} if recipe.ep > 1 else {}
    # A model's own plan would split the output layer and then gather its logits, which is not what was priced.
    whole_vocabulary = {"tp_plan": {"lm_head": "replicate"}} if recipe.tp > 1 else {}
    training: dict[str, object] = {
        "per_device_train_batch_size": launch.micro_batch,
        "gradient_accumulation_steps": launch.microbatches,
        "gradient_checkpointing": recipe.recompute == "block",
        # The weights are loaded in the plan's dtype. Autocast would widen the norms and activations of other models.
        "bf16": launch.dtype == "bf16" and bool(launch.model and launch.model.norm.is_rms),
        "fp16": False,
        **{key: True for key, (name, value) in SWITCHES.items() if getattr(options, name) == value},
    }
    # bitsandbytes' optimizer takes no sharded weights, and torchao's does.
    is_sharded = recipe.tp > 1 or (launch.zero and not launch.structure.lora)
    names = {"sgd": "sgd", "adafactor": "adafactor", "adam8bit": "adamw_torch_8bit" if is_sharded else "adamw_bnb_8bit"}
    training |= {"optim": names[options.optimizer]} if options.optimizer in names else {}
    training |= {"activation_checkpointing_kwargs": {"offload": True}} if "activations" in options.offload else {}
    is_cast = options.master_weights and launch.structure.trains_narrow_weights
    policies = {"fsdp_mixed_precision": is_cast, "fsdp_cpu_offload": "parameters" in options.offload}
    degrees |= dict.fromkeys(filter(policies.get, policies), True)
    # With no replicas, the gradients would otherwise stay whole until the last microbatch.
    if launch.microbatches > 1 and launch.shards == recipe.dp > 1:
        training["accelerator_config"] = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
    loading = {"dtype": DTYPES["f32" if is_cast else launch.dtype], **peft.quantisation_settings(launch)} | (
        {"attn_implementation": "flex_attention"} if launch.has_unusual_attention else {}
    )
    for kind in ("tp", "ep"):
        if getattr(recipe, kind) > 1 and not has_class_plan(launch.plan.graph.name, kind):
            launch.note(f"splits layers by the model's own {kind}_plan. Check that your class has one.")
    config = {
        "distributed_config": degrees | whole_vocabulary | _fsdp_plan(launch),
        "model_arguments": loading,
        **peft.lora_settings(launch),
        "training_arguments": training,
    }
    return json.dumps(config | {"shardsat": launch.record()}, indent=2) + "\n"


def _fsdp_plan(launch: Launch) -> dict[str, dict[str, str]]:
    """The usual one knows only Llama's names, and gathers all of any other model at once."""
    graph = launch.plan.graph
    stacks = {found[1]: None for name in graph.parameters if (found := _IN_A_STACK.match(name))}
    if launch.recipe.dp == 1 or list(stacks) == ["model.layers"]:
        return {}
    reads = Counter(name for node in graph.nodes for name in node.inputs)
    own = (name for name in graph.parameters if not (_IN_A_STACK.match(name) or adapter_named(name)))
    others = (name for name in own if name.endswith(".weight"))
    alone = (module_of(name) for name in others if reads[name] == 1 and graph.types[name].rank > 1)
    return {"fsdp_plan": dict.fromkeys([*(f"{each}.*" for each in stacks), *alone], "free_full_weight")}
