"""Reading Megatron-LM's flags."""

import re
from collections.abc import Iterator

from shardsat.base.errors import one_of
from shardsat.cost.software import SOFTWARE
from shardsat.frameworks.given import Given
from shardsat.frameworks.job import RunningJob
from shardsat.frameworks.megatron.flags import (
    CONTEXT_WAYS,
    DEGREES,
    FP8_RECIPES,
    GROUP_SIZE,
    OVERLAPS,
    SHARDING_STRATEGIES,
    model_flags,
)
from shardsat.frameworks.megatron.stages import rejected, stages_of
from shardsat.pipeline.one_f_one_b import OneFOneB, can_interleave
from shardsat.recipes.recipe import Recipe
from shardsat.step.structure import ModelStructure

MARKS = {*DEGREES.values(), "global-batch-size"}
# The launchers' flags, and those that change no step's price.
_HARMLESS = re.compile(
    r"nnodes|nproc-per-node|num-(nodes|gpus)|node-rank|master-.*|rdzv-.*|standalone|max-restarts|tee|role|hostfile"
    r"|nodes|ntasks.*|gpus.*|gres|cpus-per-task|container-.*|jobid|mpi|output|error|wait|kill-on-bad-exit"
    r"|distributed-(backend|timeout.*)|(padded-)?vocab-.*|max-position-embeddings|(use-)?(rotary|rope)-.*|mscale.*"
    r"|make-vocab-.*|use-flash-attn|use-mcore-models|megatron-fsdp-main-grads-dtype|no-create-attention-mask.*"
    r"|moe-(grouped-gemm|aux-loss-coeff|router-(load-balancing-type|bias-update-rate))|(min-)?lr(-.*)?|adam-.*"
    r"|weight-decay|clip-grad|init-method-.*|seed|.*loss-scale.*|hysteresis|train-(iters|samples)|exit-.*|eval-.*"
    r"|(.*-)?(data|tokenizer|log|logging|tensorboard|wandb|save|load|ckpt|dataloader)(-.*)?|split|merge-file|num-workers"
    r"|finetune|eod-mask-loss|fp8-(amax-.*|margin)|no-check-for-nan-in-loss-and-grad|moe-router-dtype|te-rng-tracker"
    r"|reuse-grad-buf-for-mxfp8-param-ag"
)
# They describe the model, but differ between ways to write the same one, or change no price.
_NOT_COMPARED = re.compile(r".*-freq|norm-epsilon|apply-layernorm-1p|group-query-attention|add-qkv-bias|softmax-type")


def read(given: Given, is_whole: bool = True) -> RunningJob:
    """Flags that describe a model are taken for all of a job's, unless they are known not to be `is_whole`."""
    return _Job(given, is_whole and given.names >= {"num-layers", "hidden-size"})


class _Job(RunningJob):
    def __init__(self, given: Given, is_whole: bool) -> None:
        super().__init__("megatron", {key: given.number(flag) for key, flag in DEGREES.items()}, given.devices)
        self._given, self._is_whole = given, is_whole
        self.batch, self.seq = given.number("global-batch-size"), given.number("seq-length")
        self.dtype = "bf16" if given.is_on("bf16") else "f16" if given.is_on("fp16") else "f32"
        self.recipe["sp"] = given.is_on("sequence-parallel")
        self._weights()
        self._precision()
        self._recomputation()
        self._traffic()
        self._cuda_graphs()

    def _weights(self) -> None:
        given = self._given
        strategy, zero = given.text("data-parallel-sharding-strategy"), int(given.is_on("use-distributed-optimizer"))
        if given.is_on("use-megatron-fsdp", "use-custom-fsdp"):
            zero = SHARDING_STRATEGIES.index(one_of(strategy or "optim_grads_params", SHARDING_STRATEGIES, "strategy"))
        if given.is_on("use-torch-fsdp2"):
            zero = 2 if given.is_on("torch-fsdp2-no-reshard-after-forward") else 3
        self.recipe["zero"], self.copies = zero, given.number("num-distributed-optimizer-instances") or 1
        if given.is_on("overlap-param-gather") != given.is_on("overlap-grad-reduce") and zero == 1:
            self.unmodelled.append("the lack of --overlap-param-gather")
        if not given.is_on("overlap-grad-reduce") and zero < 2:
            self.options["overlap"] = 0.0
        is_narrow = given.is_on("grad-reduce-in-bf16")
        if given.is_on("accumulate-allreduce-grads-in-fp32") or (self.dtype == "bf16" and not is_narrow):
            self.options["reduce_dtype"] = "f32"
        if (optimizer := given.text("optimizer")) == "sgd":
            self.options["optimizer"] = optimizer
        elif optimizer not in (None, "adam"):
            self.unmodelled.append(f"--optimizer {optimizer}")

    def _precision(self) -> None:
        given, known = self._given, {theirs: ours for ours, theirs in FP8_RECIPES.items()} | {"delayed": "fp8"}
        fp8, fp4 = given.text("fp8-recipe") or "delayed", given.text("fp4-recipe") or "nvfp4"
        if given.text("fp4-format") not in (None, "None"):
            self.options["precision"] = one_of(fp4, ["nvfp4"], "--fp4-recipe")
        elif given.text("fp8-format") not in (None, "None"):
            self.options["precision"] = known[one_of(fp8, known, "--fp8-recipe")]

    def _recomputation(self) -> None:
        given = self._given
        granularity = one_of(
            given.text("recompute-granularity") or "none", ["none", "selective", "full"], "granularity"
        )
        if given.is_on("recompute-activations") or granularity == "selective":
            modules = given.all("recompute-modules") or ["core_attn"]
            # Both ways make the experts' activations again, so a job that keeps them is priced with neither.
            if "moe_act" in modules or not given.text("num-experts"):
                self.recipe["recompute"] = "selective" if "core_attn" in modules else "cheap"
                modules = [each for each in modules if each not in ("core_attn", "moe_act", "layernorm")]
            self.unmodelled += [f"recomputing {', '.join(modules)} (the price keeps them)"] * bool(modules)
        elif granularity == "full" or given.is_on("checkpoint-activations"):
            self.recipe["recompute"] = "block"

    def _traffic(self) -> None:
        given, known = self._given, {theirs: ours for ours, theirs in CONTEXT_WAYS.items()} | {"allgather": "keys"}
        way = given.text("cp-comm-type") or "p2p"
        if (self.recipe["cp"] or 1) > 1:
            self.recipe["cp_by"] = known.get(way, "ring")
            self.unmodelled += [f"--cp-comm-type {way} (the price is for a ring)"] * (way not in known)
        self.recipe |= {key: given.is_on(flag) for key, flag in OVERLAPS.items()}
        kind, library = given.text("moe-token-dispatcher-type"), given.text("moe-flex-dispatcher-backend") or "deepep"
        if given.is_on("moe-enable-deepep") | (kind == "flex"):
            self.recipe["dispatcher"] = "deepep"
            self.unmodelled += [f"the dispatcher {library} (the price is for deepep)"] * (library != "deepep")
        elif kind not in (None, "alltoall"):
            self.unmodelled.append("--moe-token-dispatcher-type (the price is for all-to-all)")

    def _cuda_graphs(self) -> None:
        given = self._given
        parts = {*(given.all("cuda-graph-modules") or ()), *(given.all("cuda-graph-scope") or ())}
        if given.is_on("enable-cuda-graph", "external-cuda-graph") | (
            given.text("cuda-graph-impl") not in (None, "none")
        ):
            if parts <= {"full", "full_iteration"} or ("attn" in parts and parts & {"mlp", "moe"}):
                self.options["cuda_graphs"] = True
            else:
                self.unmodelled.append("CUDA graphs of a part of each layer (the price is for none)")

    def for_model(self, recipe: Recipe, structure: ModelStructure) -> Recipe:
        given, layers = self._given, structure.blocks.layers
        said = given.number("num-layers") or layers
        stages = stages_of(given, recipe.pp, said) if recipe.pp > 1 else (said,)
        if recipe.pp > 1:
            # A model of another depth keeps only the count of chunks.
            recipe = recipe.changed(interleave=len(stages) // recipe.pp, stages=stages if said == layers else None)
        for rule in self._broken_rules(recipe, structure):
            raise rejected(rule)
        own = given.number("expert-tensor-parallel-size") or recipe.tp
        if not structure.experts or recipe.ep == 1:
            recipe = recipe.changed(ep_overlap=False, dispatcher=None)
        if recipe.cp_by == "ring" and not structure.key_heads:
            recipe = recipe.changed(cp_by="keys")
        if structure.experts and own != recipe.expert_tp:
            recipe = recipe.changed(etp=own)
        method, count = given.text("recompute-method"), given.number("recompute-num-layers") or 1
        if recipe.recompute == "block" and method == "block":
            recipe = recipe.changed(recompute_layers=count)
        elif recipe.recompute == "block" and count > 1:
            self.unmodelled.append(f"--recompute-num-layers {count} (the price is for every layer, one at a time)")
        if recipe.interleave > 1 and can_interleave(recipe.pp, passes := recipe.microbatches(structure.batch)):
            priced = OneFOneB(recipe.pp, recipe.interleave, passes).round
            if (group := given.number(GROUP_SIZE) or recipe.pp) != priced:
                self.unmodelled.append(f"--{GROUP_SIZE} {group} (the price is for {priced})")
        return recipe

    def _broken_rules(self, recipe: Recipe, structure: ModelStructure) -> Iterator[str]:
        given, count = self._given, recipe.microbatches(structure.batch)
        if given.is_on("bf16") and given.is_on("fp16"):
            yield "--bf16 and --fp16 exclude each other"
        if recipe.cp > 1 and (self.seq or structure.seq) % (2 * recipe.cp):
            yield f"2 x cp = {2 * recipe.cp} must divide the sequence of {self.seq or structure.seq}"
        if (most := given.number("max-position-embeddings")) and most < (self.seq or 0):
            yield f"--max-position-embeddings is {most}, and must be at least --seq-length, {self.seq}"
        if not recipe.sp and given.is_on("tp-comm-overlap"):
            yield "--tp-comm-overlap needs --sequence-parallel"
        if recipe.ep_overlap and (recipe.ep == 1 or recipe.pp > 1 == recipe.interleave):
            yield f"--{OVERLAPS['ep_overlap']} needs expert parallelism, and in a pipeline interleaving"
        if given.is_on("use-torch-fsdp2") and (recipe.pp * recipe.ep > 1 or self.dtype == "f16"):
            yield "--use-torch-fsdp2 excludes pipelines, expert parallelism and --fp16"
        if self.options.get("optimizer") == "sgd" and given.is_on("use-distributed-optimizer"):
            yield "the distributed optimizer takes no SGD"
        if given.number("num-experts") and recipe.tp > 1 and not recipe.sp:
            yield "experts under tensor parallelism need --sequence-parallel"
        if self._is_whole and recipe.ep > 1 and not given.number("num-experts"):
            yield "--expert-model-parallel-size needs --num-experts"
        is_full = given.text("recompute-granularity") == "full"
        if self._is_whole and is_full and not given.names >= {"recompute-method", "recompute-num-layers"}:
            yield "--recompute-granularity full needs --recompute-method and --recompute-num-layers"
        group = given.number(GROUP_SIZE) or recipe.pp
        if recipe.interleave > 1 and (not recipe.pp <= group <= count or 0 < count % group < recipe.pp):
            yield f"interleaving takes the {count} microbatches in groups of {group}, and none may be under {recipe.pp}"

    def buffer_bytes(self, structure: ModelStructure) -> int | None:
        """Unless the narrow copies of the weights are what is gathered, they come on top of the weights."""
        if self._given.is_on("fp8-param-gather", "fp4-param-gather") or not (
            self.options.get("precision") and self.recipe["zero"]
        ):
            return None
        tp, pp, ep = (self.recipe[key] or 1 for key in ("tp", "pp", "ep"))
        by_experts, layers = (
            ep * (self._given.number("expert-tensor-parallel-size") or tp),
            max(1, structure.blocks.layers),
        )
        weights = map(structure.graph.types.__getitem__, structure.graph.parameters)
        own = sum(each.elements // (by_experts if each.rank > 2 else tp) for each in weights)
        return SOFTWARE["megatron"].narrow_weight_bytes * own * -(-layers // pp) // layers

    def differences(self, structure: ModelStructure) -> list[str]:
        given, model, found = self._given, structure.architecture, []
        if isinstance(model, str):
            found += [f"the model here has {model}"] * ("hidden-size" in given.names)
        for flag, own in {} if isinstance(model, str) else model_flags(model).items():
            said = given.is_on(flag) if isinstance(own, bool) else given.text(flag)
            is_said = flag in given.names or (self._is_whole and (isinstance(own, bool) or flag == "num-experts"))
            if is_said and not _NOT_COMPARED.fullmatch(flag) and _shown(said) != _shown(own):
                found.append(f"--{flag} is {_shown(said)} there and {_shown(own)} here")
        self.unmodelled += given.unheeded(_HARMLESS)
        return found


def _shown(value: object) -> str:
    if value is None or isinstance(value, bool):
        return "on" if value else "off"
    return re.sub(r"(?<=\d)\.0+$", "", str(value)[:80])
