"""The planned peak of a step beside the one that transformers, FSDP2 or DeepSpeed really reaches under our export.

One rank runs on the CPU, in a process group whose collectives move nothing, so the allocator sees the framework's own
tensors and none of a transport's. DeepSpeed must be importable: `make frameworks` installs it in a folder of its own.
"""

import argparse
import functools
import importlib
import itertools
import json
import multiprocessing
import os
import tempfile
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from measuring import print_heading
from torch import distributed, profiler
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardsat

SEQ = 128
_DECODER = {"hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 12, "vocab_size": 2048}
_DECODER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
# On a CPU dropout saves a wide mask, and keeps attention from being fused.
_NO_DROPOUT = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
MODELS: dict[str, dict[str, Any]] = {
    "llama": _DECODER,
    "gemma": _DECODER,
    "qwen2": _DECODER,
    "gpt2": {"n_embd": 128, "n_head": 4, "n_layer": 12, "vocab_size": 2048, "bos_token_id": 0, "eos_token_id": 0}
    | _NO_DROPOUT,
    "mixtral": _DECODER | {"num_local_experts": 4, "intermediate_size": 224},
}
# The generator's states would count here, and on a GPU they are in the host's memory.
_CHECKPOINTS = {"use_reentrant": False, "preserve_rng_state": False}
LAYOUTS = {
    "transformers": ("dp=1", "dp=4", "dp=4,zero=3"),
    "deepspeed": ("dp=4", "dp=4,zero=1", "dp=4,zero=2", "dp=4,zero=3"),
}
Step = Callable[[Sequence[torch.Tensor]], None]
"""It takes the microbatches."""


def with_adapters(model: Any, config: dict[str, Any]) -> Any:
    if "peft_config" not in config:
        return model
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(**config["peft_config"]), **config.get("peft_arguments", {}))


def under_transformers(folder: str, config: dict[str, Any], start_counting: Callable[[], None]) -> tuple[Step, int]:
    """As its Trainer goes about a step. With the bytes of the weights, which other threads load uncounted."""
    from transformers.distributed import DistributedConfig

    degrees = DistributedConfig(**config["distributed_config"])
    spread = {"distributed_config": degrees} if config["shardsat"]["devices"] > 1 else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **config["model_arguments"], **spread).train()
    if config["training_arguments"]["gradient_checkpointing"]:
        model.gradient_checkpointing_enable(_CHECKPOINTS)
    sharded, model = model, with_adapters(model, config)
    trained = [each for each in model.parameters() if each.requires_grad]
    if config["training_arguments"].get("optim") == "adafactor":
        optimizer = transformers.Adafactor(trained, lr=1e-3, scale_parameter=False, relative_step=False)
    else:
        optimizer = torch.optim.AdamW(trained, fused=True)

    def step(microbatches: Sequence[torch.Tensor]) -> None:
        for ids in microbatches:
            if spread and "accelerator_config" not in config["training_arguments"]:
                defer = (
                    sharded.set_requires_all_reduce
                    if degrees.dp_replicate_size > 1
                    else sharded.set_requires_gradient_sync
                )
                defer(ids is microbatches[-1])
            model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    start_counting()
    return step, sum(getattr(each, "_local_tensor", each).nbytes for each in model.parameters())


def under_deepspeed(folder: str, config: dict[str, Any], start_counting: Callable[[], None]) -> tuple[Step, int]:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would need a compiler.
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    start_counting()
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder)).train()
    if config["shardsat"]["gradient_checkpointing"]:
        model.gradient_checkpointing_enable(_CHECKPOINTS)
    model = with_adapters(model, config["shardsat"])
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def step(microbatches: Sequence[torch.Tensor]) -> None:
        for ids in microbatches:
            engine.backward(engine(input_ids=ids, labels=ids, use_cache=False).loss)
            engine.step()

    return step, 0


def real_peak(target: str, folder: str, config: dict[str, Any], microbatches: int, size: int) -> int:
    """Of the second step, when the optimizer has its state."""
    devices = config["shardsat"]["devices"]
    place = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": devices, "LOCAL_SIZE": devices, "MASTER_PORT": 0}
    os.environ |= {"MASTER_ADDR": "127.0.0.1"} | {key: str(own) for key, own in place.items()}
    distributed.init_process_group("fake", rank=0, world_size=devices, store=FakeStore())
    seen = profiler.profile(activities=[profiler.ProfilerActivity.CPU], profile_memory=True)
    step, held = globals()[f"under_{target}"](folder, config, seen.start)
    for number in range(2):
        with profiler.record_function(f"step {number}"):
            step([torch.randint(1000, (size, SEQ)) for _ in range(microbatches)])
    seen.stop()
    events = sorted(seen.profiler.kineto_results.events(), key=lambda each: each.start_ns())
    peak, op_end, is_counted = 0, 0, False
    for event in events:
        if 0 < op_end < event.start_ns():  # An op has ended, and has freed its workspace.
            peak, op_end = max(peak, held * is_counted), 0
        if (name := event.name()) == "[memory]":
            held += event.nbytes()
        elif name.startswith("aten::"):
            op_end = op_end or event.end_ns()
        is_counted |= name == "step 1"
    return peak


@functools.cache
def graph_of(folder: str, batch: int) -> shardsat.Graph:
    return shardsat.load_model(folder, train=True, batch=batch, seq=SEQ)


def peaks(target: str, folder: str, recipe: shardsat.Recipe, microbatches: int, **options: Any) -> tuple[int, int]:
    """The planned one, and the real one."""
    graph = graph_of(folder, recipe.dp * microbatches * recipe.micro_batch)
    plan = shardsat.estimate(graph, recipe, train=True, target=target, **options)
    job = (target, folder, json.loads(shardsat.export(plan, target)), microbatches, recipe.micro_batch)
    with multiprocessing.Pool(1) as pool:  # A process can join only one group.
        return plan.peak_memory_bytes, pool.apply(real_peak, job)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", default=list(LAYOUTS), choices=LAYOUTS)
    parser.add_argument("--models", nargs="+", choices=MODELS)
    parser.add_argument("--micro-batch", type=int, default=2)
    parser.add_argument("--layouts", nargs="+", help="in place of each target's own")
    parser.add_argument("--set", action="append", default=[], metavar="OPTION=JSON", help="such as lora=8")
    parser.add_argument("--quick", action="store_true", help="one case, to see that the experiment runs")
    args = parser.parse_args()
    ways, layouts = (
        list(itertools.product(("none", "block"), (1, 2))),
        dict.fromkeys(LAYOUTS, args.layouts) if args.layouts else LAYOUTS,
    )
    options = {name: json.loads(value) for name, _, value in (each.partition("=") for each in args.set)}
    if args.quick:
        args.targets, args.models = ["transformers"], args.models or ["llama"]
        ways, layouts = ways[-1:], {"transformers": LAYOUTS["transformers"][-1:]}
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    os.environ["DS_ACCELERATOR"] = "cpu"
    for target in args.targets:
        importlib.import_module(target)  # Once, and not in every process.
    print_heading(["Model", "Target", "Layout", *(f"{recompute}, {count}" for recompute, count in ways)])
    for kind in args.models or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            config = transformers.AutoConfig.for_model(kind, **MODELS[kind])
            transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
            for target, layout in ((each, layout) for each in args.targets for layout in layouts[each]):
                found = [
                    peaks(
                        target,
                        folder,
                        shardsat.Recipe(layout, micro_batch=args.micro_batch, recompute=way),
                        count,
                        **options,
                    )
                    for way, count in ways
                ]
                cells = (f"{planned / real:.4f} of {real / 2**20:.0f} MiB" for planned, real in found)
                print(f"| {kind} | {target} | `{layout}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
