"""Trains a tiny Llama under an export, and in one process: `python train.py LIBRARY FILE`. The two must agree."""

import json
import os
import socket
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from torch import distributed

STEPS = 3


def llama(sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "mixtral" if sizes["experts"] else "llama",
        num_local_experts=sizes["experts"],
        num_hidden_layers=sizes["layers"],
        hidden_size=sizes["hidden"],
        intermediate_size=sizes["feed_forward"],
        num_attention_heads=sizes["heads"],
        num_key_value_heads=sizes["key_heads"],
        vocab_size=sizes["vocabulary"],
        use_cache=False,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def adapted(model, config):
    """With the same first values in every process."""
    if not (settings := config.get("peft_config") or config["shardsat"].get("peft_config")):
        return model
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


def batches(job):
    shape = (STEPS, job["batch"], job["seq"])
    return torch.randint(job["model"]["vocabulary"], shape, generator=torch.Generator().manual_seed(1))


def alone(config):
    job = config["shardsat"]
    model = adapted(llama(job["model"]), config)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for batch in batches(job):
        (loss := model(batch, labels=batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def own_microbatches(batch, tp, size):
    """Replicas get different sequences, and the devices of one replica the same."""
    return batch.chunk(distributed.get_world_size() // tp)[distributed.get_rank() // tp].split(size)


def under_deepspeed(config, _):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would need a compiler.
    job, tp = config["shardsat"], config.get("tensor_parallel", {}).get("autotp_size", 1)
    model = adapted(llama(job["model"]), config)
    if job["gradient_checkpointing"]:
        model.gradient_checkpointing_enable()
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    config = config | {"zero_allow_untested_optimizer": True, "gradient_clipping": 0}
    config |= {"optimizer": {"type": "SGD", "params": {"lr": 0.5}}}
    engine, *_ = deepspeed.initialize(model=model, model_parameters=list(model.parameters()), config=config)
    for batch in batches(job):
        losses = []
        for part in own_microbatches(batch, tp, config["train_micro_batch_size_per_gpu"]):
            engine.backward(loss := engine(part, labels=part).loss)
            engine.step()
            losses.append(loss.detach())
        yield torch.stack(losses).mean()


def under_transformers(config, folder):
    from transformers.distributed import DistributedConfig

    job, training = config["shardsat"], config["training_arguments"]
    degrees = DistributedConfig(**config["distributed_config"])
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, distributed_config=degrees, **config["model_arguments"]
    )
    model = adapted(model.train(), config)
    if training["gradient_checkpointing"]:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    for batch in batches(job):
        losses = []
        for part in own_microbatches(batch, degrees.tp_size, training["per_device_train_batch_size"]):
            (loss := model(part, labels=part).loss / training["gradient_accumulation_steps"]).backward()
            losses.append(loss.detach())
        for weight in model.parameters() if "peft_config" in config else ():  # As the Trainer does for whole ones.
            if weight.grad is not None:
                distributed.all_reduce(weight.grad.div_(distributed.get_world_size()))
        optimizer.step()
        optimizer.zero_grad()
        yield torch.stack(losses).sum()


def rank_main(rank, library, config, folder, port, expected):
    devices = config["shardsat"]["devices"]
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": devices, "LOCAL_SIZE": devices, "MASTER_PORT": port}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", **{key: str(value) for key, value in place.items()}}
    distributed.init_process_group("gloo", init_method=Path(folder, "store").as_uri(), rank=rank, world_size=devices)
    losses = torch.stack(list(globals()[f"under_{library}"](config, folder)))
    distributed.all_reduce(losses)
    torch.testing.assert_close(losses / devices, torch.tensor(expected), atol=2e-5, rtol=0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    config = json.loads(Path(sys.argv[2]).read_text())
    expected = list(alone(config))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        llama(config["shardsat"]["model"]).save_pretrained(folder)
        arguments = (sys.argv[1], config, folder, port, expected)
        torch.multiprocessing.start_processes(rank_main, arguments, config["shardsat"]["devices"], start_method="fork")
