"""A plan as the arguments of transformers' `DistributedConfig` and `TrainingArguments`."""

import json

from shardsat.frameworks.launch import Launch
from shardsat.recipes.targets import has_tp_plan


def as_json(launch: Launch) -> str:
    recipe = launch.recipe
    degrees = {"dp_replicate_size": recipe.dp // launch.shards, "fsdp_size": launch.shards, "tp_size": recipe.tp}
    # A model's own plan would split the output layer and then gather its logits, which is not what was priced.
    whole_vocabulary = {"tp_plan": {"lm_head": "replicate"}} if recipe.tp > 1 else {}
    training: dict[str, object] = {
        "per_device_train_batch_size": launch.micro_batch,
        "gradient_accumulation_steps": launch.microbatches,
        "gradient_checkpointing": recipe.recompute == "block",
        "bf16": launch.dtype == "bf16",
        "fp16": launch.dtype == "f16",
    }
    training |= {"optim": "sgd"} if launch.plan.options.optimizer == "sgd" else {}
    if recipe.tp > 1 and not has_tp_plan(launch.plan.graph.name):
        launch.note("splits the layers by the model's own tp_plan. Check that your class has one, or nothing is split.")
    config = {"distributed_config": degrees | whole_vocabulary, "training_arguments": training}
    return json.dumps(config | {"shardsat": launch.record()}, indent=2) + "\n"
