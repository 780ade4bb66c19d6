"""Reading a DeepSpeed config."""

import re
import warnings

from shardsat.base.errors import InputError, Notice
from shardsat.base.units import format_bytes
from shardsat.frameworks import peft
from shardsat.frameworks.deepspeed.keys import NARROW_STATE, OFFLOADS
from shardsat.frameworks.given import Given, plain
from shardsat.frameworks.job import RunningJob
from shardsat.recipes.recipe import Recipe
from shardsat.step.structure import ModelStructure

_BATCH = ("train-batch-size", "train-micro-batch-size-per-gpu", "gradient-accumulation-steps")
MARKS = {*_BATCH, "zero-optimization", "zero-optimization.stage"}
_DTYPES = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "f16"}
_OPTIMIZERS = {"adam": "adam", "fusedadam": "adam", "muon": "muon"}
_PERSISTENCE = "zero-optimization.stage3-param-persistence-threshold"
_USUAL_PERSISTENCE = 100_000
_USUAL_ELEMENTS = {"reduce-bucket-size": 5 * 10**8, "stage3-max-live-parameters": 10**9}
# The default memory limit leaves room for so many bytes of small weights that stay whole.
_NEGLIGIBLE_BYTES = 2**26
# Settings that change no step's price.
_HARMLESS = re.compile(
    r"(shardsat|scheduler|optimizer\.params|tensorboard|wandb|csv-monitor|comet|checkpoint|activation-checkpointing"
    r"|flops-profiler|comms-logger)\..*|(fp16|bf16|bfloat16)\.(?!.*(master|states)).*|gradient-clipping|steps-per-print"
    r"|wall-clock-breakdown|dump-state|zero-allow-untested-optimizer|zero-force-ds-cpu-optimizer|prescale-gradients"
    r"|gradient-predivide-factor|zero-optimization\.(.*bucket-size|contiguous-gradients|reduce-scatter"
    r"|allgather-partitions|sub-group-size|round-robin-gradients|stage3-(gather|max-reuse)-.*|offload-\w+\.(?!device).*)"
)


def read(given: Given) -> RunningJob:
    return _Job(given)


def _elements(given: Given, name: str) -> int:
    """A trainer makes "auto" smaller than the usual size."""
    count = given.number(f"zero-optimization.{name}", 0)
    return _USUAL_ELEMENTS[name] if count is None else count


class _Job(RunningJob):
    def __init__(self, given: Given) -> None:
        zero = given.number("zero-optimization.stage", 0) or int(given.is_on("zero-optimization"))
        tp, cp = given.number("tensor-parallel.autotp-size", 0) or 1, given.number("sequence-parallel-size") or 1
        recipe = {"zero": zero, "tp": tp, "cp": cp, "whole_vocab": tp > 1}
        super().__init__("deepspeed", recipe, given.number("shardsat.devices"), seq=given.number("shardsat.seq"))
        ep = given.number("expert-parallel.autoep-size")
        self.recipe["ep"] = ep if given.is_on("expert-parallel.enabled") else None
        self.recipe["recompute"] = "block" if given.is_on("shardsat.gradient-checkpointing") else None
        if zero == 3 and (shards := given.number("zero-optimization.mics-shard-size", -1) or 0) > 0:
            self.recipe["zero_group"] = shards
        self._persistence = given.number(_PERSISTENCE, 0)
        self._elements = {name: _elements(given, name) for name in _USUAL_ELEMENTS}
        self._batches(given)
        self._weights(given)
        self._fine_tuning(given)
        if any(name.startswith("activation-checkpointing") for name in given.names):
            self.unmodelled.append(
                "activation_checkpointing (if the model recomputes its layers, add --recompute block)"
            )
        self.unmodelled += given.unheeded(_HARMLESS)

    def _batches(self, given: Given) -> None:
        self.batch, micro_batch, self.microbatches = map(given.number, _BATCH)
        self.recipe["micro_batch"], tp, steps = micro_batch, self.recipe["tp"], self.microbatches
        if self.batch and micro_batch and steps:
            if self.batch % (micro_batch * steps):
                raise InputError(
                    f"train_batch_size is {self.batch}, which is no multiple of {micro_batch} x {steps}. Correct one."
                )
            # Under tensor parallelism, the batch counts either all devices or only the replicas.
            if (counted := self.batch // micro_batch // steps) % tp or tp == 1:
                self.devices = counted * tp * self.recipe["cp"]
            else:
                self.batch = None

    def _weights(self, given: Given) -> None:
        enabled = {(given.text(f"{key}.enabled") or "").lower(): ours for key, ours in _DTYPES.items()}
        self.dtype = enabled.get("true", None if "auto" in enabled else "f32")
        if not given.is_on("zero-optimization.overlap-comm", default=self.recipe["zero"] == 3):
            self.options["overlap"] = 0.0
        if "fp32" in (given.text("communication-data-type"), given.text("data-types.grad-accum-dtype")):
            self.options["reduce_dtype"] = "f32"
        optimizer = (given.text("optimizer.type") or given.text("shardsat.optim") or "adam").lower()
        if (own := _OPTIMIZERS.get(optimizer) or peft.optimizer_named(optimizer)) is None:
            self.unmodelled.append("optimizer.type")
        elif own != "adam":
            self.options["optimizer"] = own

    def _fine_tuning(self, given: Given) -> None:
        if self.dtype == "bf16" and all(given.is_on(f"bf16.{plain(key)}") for key in NARROW_STATE):
            self.options["master_weights"] = False
        # Under stage 1 the gradients stay on the device, which is not what is priced.
        places = {kind: f"zero-optimization.{plain(key)}.device" for kind, key in OFFLOADS.items()}
        least = {"optimizer": 2, "parameters": 3}
        kinds = [kind for kind, key in places.items() if self.recipe["zero"] >= least[kind] and given.is_on(key)]
        self.options |= {"offload": tuple(kinds)} if kinds else {}
        if any(given.text(places[kind]) != "cpu" for kind in kinds):
            self.unmodelled.append("offloading to nvme (it is priced as the host's memory)")
        peft.read_lora(given, self, "shardsat.peft-config.")
        peft.read_quantisation(given, self, "shardsat.quantization-config.")
        if "lora" in self.options and not given.is_on(f"bf16.{plain(NARROW_STATE[0])}"):
            self.options.pop("master_weights", None)  # It narrows the adapters itself, and keeps its own copy.

    def buffer_bytes(self, structure: ModelStructure) -> int | None:
        """Two buckets take turns below stage 3. That stage has one, and the weights that it fetched ahead or kept."""
        weights = [structure.graph.types[name] for name in structure.graph.parameters]
        bucket, live = self._elements.values()
        total, size = sum(each.elements for each in weights), max(each.item_bytes for each in weights)
        other = bucket if self.recipe["zero"] < 3 else min(total, live)
        return (bucket + other) * (4 if "reduce_dtype" in self.options else size)

    def for_model(self, recipe: Recipe, structure: ModelStructure) -> Recipe:
        """ZeRO-3 leaves small weights whole. If they add up to much, all weights are priced so."""
        graph, most = structure.graph, _USUAL_PERSISTENCE if self._persistence is None else self._persistence
        whole = sum(graph.types[name].nbytes for name in graph.parameters if graph.types[name].elements <= most)
        if recipe.zero < 3 or whole <= _NEGLIGIBLE_BYTES:
            return recipe
        message = (
            f"stage3_param_persistence_threshold keeps {format_bytes(whole)} of the weights whole on each device, "
            "so the job is priced as ZeRO-2, which keeps all of them."
        )
        warnings.warn(message, Notice, stacklevel=2)
        return recipe.changed(zero=2)
