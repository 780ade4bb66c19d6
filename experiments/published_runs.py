"""A row of a table of published runs, as the model, the recipe, the hardware and the options that a user would give."""

import csv
import dataclasses
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import shardsat

_BUILT_IN_FAMILIES = ("llama", "gpt", "gpt2", "mpt", "mixtral", "")
_SCHEDULES = {"zb-1p": "zero-bubble", "zb-2p": "zero-bubble", "zb-v": "zb-v", "dualpipe": "dualpipe-v"}
_MEGATRONS_KERNELS = ("transformer-engine", "softmax gelu dropout")
# Of its usual speed, what a GPU is taken to keep under a lower limit of power: the root of 500 W over 700 W.
_UNDER_A_POWER_LIMIT = 0.85
# The fullest expert of a router that is not forced to be even.
_LEARNED_LOAD = 1.25
_USUAL_RANK = 16
_PRICED_SOFTWARE = ("transformers", "deepspeed", "megatron", "torchtitan")
# Other trainers for fine-tuning also run a model's modules under autograd and FSDP2.
_FOR_OTHER_SOFTWARE = "transformers"


class Model(NamedTuple):
    name: str
    sizes: tuple[tuple[str, Any], ...]
    dims: tuple[tuple[str, int], ...] = ()

    def load(self) -> shardsat.Graph:
        return shardsat.load_model(self.name, train=True, dims=dict(self.dims), **dict(self.sizes))


class Run(NamedTuple):
    row: Mapping[str, str]
    """A column that the table lacks is blank."""
    configs: Path
    changes: Mapping[str, float]

    def number(self, column: str, default: int = 1) -> int:
        return int(self.row[column] or default)

    @property
    def model(self) -> Model:
        row = self.row
        sizes = {"batch": int(row["global_batch"]), "seq": int(row["seq"]), "layers": int(row["layers"])}
        given = sizes | {"dtype": row["dtype"] or None}
        if row["config"] and row["family"] not in _BUILT_IN_FAMILIES:
            given["layers"] = sizes["layers"] + self._further_layers
            return Model(str(self.configs / row["config"]), tuple(given.items()))
        columns = {
            "hidden": "hidden",
            "heads": "heads",
            "feed_forward": "ffn",
            "vocabulary": "vocab",
            "positions": "seq",
        }
        dims = {name: int(row[column]) for name, column in columns.items()} | {
            "flash": int(row["flash_attention"] != "0")
        }
        if row["gated_mlp"] != "1":  # Only GPT trains with dropout, and its fused kernels keep no mask.
            has_masks = row["family"].startswith("gpt") and row["fused_kernels"] != "transformer-engine"
            return Model("gpt2", tuple(given.items()), (*dims.items(), ("joined_qkv", 0), ("dropout", has_masks + 0)))
        dims |= {"key_heads": self.number("kv_heads", int(row["heads"])), "tied": self.number("tied", 0)}
        dims |= (
            {"experts": self.number("experts"), "routes": self.number("top_k", 2)} if self.number("experts") > 1 else {}
        )
        dims |= {"fused_norm": int(row["fused_kernels"] not in ("none", "softmax") and row["compiled"] != "0")}
        return Model("llama3-8b", tuple(given.items()), tuple(dims.items()))

    @property
    def _further_layers(self) -> int:
        """Those that predict further tokens."""
        path = self.configs / self.row["config"]
        return int(json.loads(path.read_bytes()).get("num_nextn_predict_layers") or 0) if path.is_file() else 0

    @property
    def recipe(self) -> shardsat.Recipe:
        row, has_experts = self.row, self.number("ep") > 1
        keys: dict[str, Any] = {
            key: int(row[key]) for key in ("dp", "tp", "cp", "pp", "ep", "zero", "micro_batch") if row[key]
        }
        if self.number("pp") > 1:
            keys |= {"interleave": self.number("virtual_stages"), "schedule": _SCHEDULES.get(row["schedule"])}
        if row["zero_group"] and self.number("zero", 0):
            keys["zero_group"] = int(row["zero_group"])
        if row["schedule"] == "dualpipe":  # It is two of DualPipeV, each on half of the ranks.
            keys |= {"pp": keys["pp"] // 2, "dp": 2 * keys["dp"], "zero_group": None}
        if self.number("cp") > 1 and "cp-all-to-all" not in row["variant"]:
            keys["cp_by"] = "ring" if self._software == "megatron" else "keys"
        # XLA splits the activations over a tensor axis of its own accord.
        is_split = row["sequence_parallel"] == "1" or (
            row["hardware"].startswith("tpu") and not row["sequence_parallel"]
        )
        if has_experts:
            keys |= {"etp": row["etp"] or None, "ep_overlap": row["overlap_ep"] == "1"}
            keys["dispatcher"] = "deepep" if row["dispatcher"] in ("deepep", "hybridep") else None
        keys |= {
            "sp": is_split and self.number("tp") > 1,
            "tp_overlap": row["overlap_tp"] == "1" and self.number("tp") > 1,
        }
        return shardsat.Recipe(**keys, **self._recomputation)

    @property
    def _recomputation(self) -> dict[str, Any]:
        way, variant = self.row["recompute"], self.row["variant"]
        if way == "some-layers":
            return {"recompute": "full", "recompute_layers": max(1, self.number("layers") // self.number("pp") // 2)}
        if way == "modules":  # What is neither kept nor offloaded is made again.
            is_little = "redo-" in variant and "redo-moe" not in variant.split("+")
            return {"recompute": "cheap" if is_little else "full"}
        return {"recompute": "cheap" if way == "selective-op" else way or None}

    @property
    def hardware(self) -> shardsat.Hardware:
        row, name = self.row, self.row["hardware"].removesuffix("-80")
        # This H100 has more memory, and slower.
        keys: dict[str, Any] = (
            {"base": "h100", "memory_bytes": "93.6GiB", "memory_bandwidth": 2.4e12}
            if name == "h100-96"
            else {"base": name}
        )
        if row["gpus_per_node"]:
            is_a_rack = shardsat.Hardware.load(keys["base"]).devices_per_host is not None
            keys["devices_per_host" if is_a_rack else "devices_per_node"] = int(row["gpus_per_node"])
        if row["network_gbps_per_gpu"]:
            keys["network_bandwidth"] = float(row["network_gbps_per_gpu"]) * 1e9 / 8
        hardware = shardsat.Hardware.from_json(keys | dict(self.changes))
        is_limited = name == "h100-96" or "power-limited" in row["variant"]
        return dataclasses.replace(
            hardware,
            sustained_share=hardware.sustained_share * (_UNDER_A_POWER_LIMIT if is_limited else 1),
            **self._attention(hardware),
        )

    def _attention(self, hardware: shardsat.Hardware) -> dict[str, Any]:
        """The presets were timed with the best kernel for their chip. Without Transformer Engine, torch had version 2.

        By the FlashAttention papers, that is about twice as fast as 1. On the H100, 3 is 1.5 to 2 times as fast as 2,
        which gains nothing from later chips.
        """
        hopper, version = shardsat.Hardware.load("h100"), self.row["flash_attention"]
        slower = 2 if version == "1" else 1
        if "fp8-block" in hardware.precisions and (
            version in ("1", "2") or self.row["fused_kernels"] != "transformer-engine"
        ):
            efficiency = hopper.attention_efficiency / 1.75 * hopper.flops / hardware.flops
            return {"attention_efficiency": efficiency / slower, "attention_ramp": hopper.attention_ramp}
        return {"attention_efficiency": hardware.attention_efficiency / slower}

    @property
    def _software(self) -> str | None:
        return "megatron" if self.row["fused_kernels"] in _MEGATRONS_KERNELS else None

    @property
    def _offloaded(self) -> list[str]:
        return [kind for kind in ("optimizer", "parameters", "activations") if kind[:5] in self.row["offload"]]

    @property
    def options(self) -> dict[str, Any]:
        row = self.row
        is_eager = row["compiled"] != "1" and row["fused_kernels"] in ("none", "softmax", "rmsnorm")
        return {
            "software": self._software,
            "kernels": "eager" if is_eager or row["compiled"] == "0" else None,
            "overlap": 0 if row["overlap_dp"] == "0" else None,
            "reduce_dtype": "f32" if row["grad_dtype"] == "fp32" else None,
            "precision": None if row["precision"] in ("", "bf16") else row["precision"],
            "cuda_graphs": row["cuda_graphs"] in ("full", "partial"),
            "lora": self.number("lora_rank", _USUAL_RANK) if row["task"] == "lora" else None,
            "offload": self._offloaded,
            "expert_load": _LEARNED_LOAD if row["routing"] == "learned" else 1.0,
        }

    @property
    def nearest(self) -> Iterator[str]:
        row = self.row
        stand_ins = {
            "some modules are recomputed, and all cheap ops or whole layers are priced": row["recompute"] == "modules",
            "some layers are recomputed, and half of them are priced": row["recompute"] == "some-layers",
            "some activations are offloaded, and all are priced so": "activations" in self._offloaded,
            "a part of each layer is a CUDA graph, and a whole one is priced": row["cuda_graphs"] == "partial",
            "the dispatcher is hybridep, and deepep is priced": row["dispatcher"] == "hybridep",
            f"the schedule is {row['schedule']}, and {_SCHEDULES.get(row['schedule'])} is priced": row["schedule"]
            in ("zb-2p", "dualpipe"),
            f"adapters are trained, and those of rank {_USUAL_RANK} on all linear layers are priced": row["task"]
            == "lora",
            "texts are packed, and attention over the whole sequence is priced": "packed" in row["variant"],
            "Adam's moments have 16 bits, and 32 are priced": "bf16-moments" in row["variant"],
            f"routing is learned, and a load of {_LEARNED_LOAD} is priced": row["routing"] == "learned",
            "a layer predicts further tokens, and is priced as an ordinary one": row["config"] and self._further_layers,
        }
        return filter(stand_ins.__getitem__, stand_ins)


class FineTuningRun(Run):
    """A row of a table that has a `method`. All of its devices are data parallel."""

    @property
    def model(self) -> Model:
        sizes = {"batch": self.number("global_batch"), "seq": self.number("seq")}
        return Model(str(self.configs / self.row["config"]), tuple(sizes.items()))

    @property
    def recipe(self) -> shardsat.Recipe:
        keys = {key: self.row[key] or None for key in ("zero", "micro_batch", "recompute")}
        return shardsat.Recipe(dp=self.number("devices"), **keys)

    @property
    def hardware(self) -> shardsat.Hardware:
        return shardsat.Hardware.from_json({"base": self.row["hardware"] or "h100", **self.changes})

    @property
    def options(self) -> dict[str, Any]:
        row, is_lora = self.row, self.row["method"] != "full"
        return {
            "software": row["software"] if row["software"] in _PRICED_SOFTWARE else _FOR_OTHER_SOFTWARE,
            # A chunked loss comes with Liger's kernels, which fuse the norms and the activations too.
            "kernels": "fused" if row["compiled"] == "1" or row["loss"] == "chunked" else "eager",
            "loss": row["loss"] or None,
            "optimizer": row["optimizer"].removeprefix("paged").lstrip("-_") or "adam",
            "master_weights": {"0": False, "1": True}.get(row["master_weights"]),
            "lora": self.number("lora_rank", _USUAL_RANK) if is_lora else None,
            "lora_targets": row["lora_targets"] if is_lora else None,
            "base_dtype": {"4": "nf4", "8": "int8"}.get(row["base_bits"]),
            "offload": self._offloaded,
        }

    @property
    def nearest(self) -> Iterator[str]:
        row = self.row
        stand_ins = {
            f"the software is {row['software']}, and {_FOR_OTHER_SOFTWARE} is priced": row["software"]
            not in _PRICED_SOFTWARE,
            "the hardware is unknown, and an H100 is priced": not row["hardware"],
            "attention holds its scores, and a fused kernel is priced": row["flash_attention"] == "0",
            f"the method is {row['method']}, and LoRA is priced": row["method"] not in ("full", "lora"),
        }
        return filter(stand_ins.__getitem__, stand_ins)


def runs_in(table: Path, changes: Mapping[str, float] = {}) -> list[Run]:
    """Its models' configs are in `models`, beside it."""
    with table.open(newline="", encoding="utf-8-sig") as file:
        rows = [defaultdict(str, row) for row in csv.DictReader(file)]
    return [(FineTuningRun if "method" in row else Run)(row, table.parent / "models", changes) for row in rows]
