"""What each training framework can run, as recipes. docs/frameworks.md gives the reasons."""

import functools
import importlib.util
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from shardsat.cost.precision import NARROW
from shardsat.cost.software import LOSS_CHUNKS, SOFTWARE, Recompute, kernels_for
from shardsat.pipeline.one_f_one_b import can_interleave
from shardsat.recipes.megatron_models import parts_without_flags
from shardsat.recipes.recipe import Recipe
from shardsat.space.options import SPEED_UPS, Options
from shardsat.step.structure import ModelStructure


class Target(NamedTuple):
    name: str
    release: str
    zero: tuple[int, ...]
    """The stages of ZeRO, with no pipeline."""
    hybrid: tuple[int, ...] = ()
    """Those that can shard over fewer than all data-parallel devices."""
    zero_in_pipelines: tuple[int, ...] = ()
    """With none, it has no pipelines."""
    zero_with_tp: tuple[int, ...] = (0, 1, 2, 3)
    zero_with_cp: tuple[int, ...] = ()
    zero_with_ep: tuple[int, ...] = ()
    zero_with_accumulation: tuple[int, ...] = (0, 1, 2, 3)
    """Those that work as they are priced, with several microbatches and no pipeline."""
    recompute: tuple[Recompute, ...] = ("none", "block")
    rough_recompute: tuple[Recompute, ...] = ()
    """Those of them that free little, and are priced only roughly. A search never chooses one, but a user may."""
    recomputes_some_layers: bool = False
    cp_by: tuple[str, ...] = ()
    has_sp: bool = False
    splits_vocabulary: bool = True
    interleaves: bool = False
    has_stages_without_layers: bool = False
    ties_across_stages: bool = True
    fills_its_pipeline: bool = False
    """Whether it needs as many microbatches as ranks."""
    splits_an_expert: bool = True
    """Whether tensor parallelism can split each expert while expert parallelism shares them out."""
    splits_experts_beside_tp: bool = True
    has_etp: bool = False
    """Whether the experts' tensor parallelism has a degree of its own."""
    needs_sp_for_experts: bool = False
    splits_experts_with_biases: bool = True
    zero_with_sgd: tuple[int, ...] = (0, 1, 2, 3)
    zero_with_wide_gradients: tuple[int, ...] = (0, 1, 2, 3)
    """Those under which 16-bit weights can have 32-bit gradients."""
    optimizers: tuple[str, ...] = ("adam", "sgd", "none")
    zero_with_master_weights: tuple[int, ...] = (0, 1, 2, 3)
    zero_without_master_weights: tuple[int, ...] = ()
    """Both are of 16-bit weights that it trains."""
    zero_with_lora: tuple[int, ...] = ()
    zero_with_codes: Mapping[str, tuple[int, ...]] = {}
    """By the codes of a quantised base."""
    zero_with_offload: Mapping[tuple[str, ...], tuple[int, ...]] = {}
    """By the kinds other than activations that it can offload together."""
    offloads_checkpoints: bool = False
    """Whether it can offload the inputs of the layers that it recomputes."""
    narrow_gradients: bool = True
    dtypes: tuple[str, ...] = ("bf16", "f16", "f32")
    precisions: tuple[str, ...] = ()
    """The formats of products that its settings can ask for."""
    narrows_experts: bool = True
    fuses: bool = True
    captures: bool = False
    """Whether it can make a CUDA graph of a whole step."""
    chunks_the_loss: bool = True
    builds_the_model: bool = False
    """Whether its flags describe the model. The others are given one."""
    needs_fused_attention: bool = False
    expert_presets: tuple[str, ...] = ()
    """If it can share out only the experts of some of transformers' types of model, those."""
    needs_class_plans: tuple[str, ...] = ()
    """The kinds of parallelism for which the model's class in transformers must say how its layers are split."""

    def can_offload(self, kinds: tuple[str, ...]) -> bool:
        others = _but_activations(kinds)
        return (not others or others in self.zero_with_offload) and (others == kinds or self.offloads_checkpoints)

    def model_faults(self, structure: ModelStructure) -> Iterator[str]:
        """What rules out every recipe. Each completes "it has no ..."."""
        if self.builds_the_model:
            model = structure.architecture
            for part in [model] if isinstance(model, str) else parts_without_flags(model):
                yield f"flags for a model that has {part}"
        if structure.lora and not self.zero_with_lora:
            yield "export of LoRA"
        if structure.codes and structure.codes not in self.zero_with_codes:
            yield f"export of weights in {structure.codes}"
        if structure.dtype not in self.dtypes:
            yield f"training in {structure.dtype}"
        if self.needs_fused_attention and not structure.key_heads:
            yield "model but a transformer with fused attention"

    def faults(self, recipe: Recipe, structure: ModelStructure, options: Options) -> Iterator[str]:
        """The same, of a recipe."""
        tp, pp, cp, ep, zero = recipe.tp, recipe.pp, recipe.cp, recipe.ep, recipe.effective_zero
        microbatches, shards = recipe.microbatches(structure.batch), recipe.zero_group or recipe.dp * cp
        is_narrow, on_host = structure.trains_narrow_weights, _but_activations(tuple(options.offload))
        # Software with no master copies of its own gets them by holding 32 bits, and casting as it gathers.
        is_cast = is_narrow and options.master_weights and not SOFTWARE[self.name].master_weights
        together = {
            "": (pp == 1, self.zero),
            "pipelines": (pp > 1, self.zero_in_pipelines),
            "tensor parallelism": (tp > 1, self.zero_with_tp),
            "context parallelism": (cp > 1, self.zero_with_cp),
            "expert parallelism": (ep > 1, self.zero_with_ep),
            "hybrid sharding": (zero and shards < recipe.dp * cp, self.hybrid),
            "microbatches": (microbatches > 1 == pp, self.zero_with_accumulation),
            "SGD": (options.optimizer == "sgd", self.zero_with_sgd),
            "32-bit gradients": (
                options.reduce_dtype == "f32" != structure.dtype and not is_cast,
                self.zero_with_wide_gradients,
            ),
            "master weights": (is_narrow and options.master_weights, self.zero_with_master_weights),
            "training without master weights": (
                is_narrow and not options.master_weights,
                self.zero_without_master_weights,
            ),
            "LoRA": (structure.lora and self.zero_with_lora, self.zero_with_lora),
            f"weights in {structure.codes}": (
                structure.codes in self.zero_with_codes,
                self.zero_with_codes.get(str(structure.codes), ()),
            ),
            f"--offload {','.join(on_host)}": (on_host, self.zero_with_offload.get(on_host, ())),
        }
        for what, (is_used, stages) in together.items():
            if is_used and zero not in stages:
                yield " with ".join(filter(None, (f"zero={zero}" * bool(stages), what)))
        is_chunked, is_wide = options.loss == "chunked", "f32" in (options.reduce_dtype, structure.dtype)
        lacks = {
            **self._lacks(recipe, structure),
            **self._lacks_for_speed(recipe, structure, options),
            **self._lacks_for_fine_tuning(recipe, structure, options),
            "gradients of under 32 bits": not (is_wide or (self.narrow_gradients and not is_cast)),
            f"setting for products in {options.precision}": options.precision not in (None, "bf16", *self.precisions),
            f"setting for experts in {options.precision}": options.precision in self.precisions
            and structure.experts
            and not self.narrows_experts,
            "fused kernels": options.kernels == "fused" and not self.fuses,
            "chunked loss": is_chunked and not self.chunks_the_loss,
            f"chunked loss unless {LOSS_CHUNKS} x cp x tp divides the sequence": is_chunked
            and self.chunks_the_loss
            and structure.seq % (LOSS_CHUNKS * cp * tp),
        }
        yield from (what for what, is_missing in lacks.items() if is_missing)

    def _lacks_for_fine_tuning(
        self, recipe: Recipe, structure: ModelStructure, options: Options
    ) -> Mapping[str, object]:
        offloads_activations, on_host = "activations" in options.offload, _but_activations(tuple(options.offload))
        return {
            f"setting for the optimizer {options.optimizer}": options.optimizer not in self.optimizers,
            "LoRA or quantised weights under tensor or expert parallelism": (structure.lora or structure.codes)
            and recipe.tp * recipe.ep > 1,
            "quantised experts": structure.codes and structure.has_quantised_experts,
            "offloading of adapters": structure.lora and on_host and SOFTWARE[self.name].keeps_adapters_whole,
            f"{options.optimizer} on the host": "optimizer" in on_host and options.optimizer != "adam",
            "adafactor on weights that are split": options.optimizer == "adafactor"
            and (recipe.tp > 1 or (recipe.effective_zero and not structure.lora)),
            "training in f16 without master weights": structure.dtype == "f16" and not options.master_weights,
            "--offload activations": offloads_activations and not self.offloads_checkpoints,
            "offloading of activations unless whole layers are recomputed": offloads_activations
            and self.offloads_checkpoints
            and recipe.recompute != "block",
        }

    def _lacks_for_speed(self, recipe: Recipe, structure: ModelStructure, options: Options) -> Mapping[str, object]:
        software, pipeline = SOFTWARE[self.name], recipe.pipeline(structure.batch)
        asked = {key for key, off in SPEED_UPS.items() if recipe.speed_ups.get(key, getattr(options, key)) != off}
        lacks: dict[str, object] = {key: key not in software.speed_ups for key in sorted(asked - {"ring_attention"})}
        asked &= set(software.speed_ups)
        if "tp_overlap" in asked:
            lacks["tp_overlap without sp and fused kernels"] = not (recipe.sp and options.kernels == "fused")
        if "ep_overlap" in asked:
            lacks["ep_overlap without ep"] = recipe.ep == 1
            lacks["ep_overlap in a pipeline that is not interleaved"] = recipe.pp > 1 == recipe.interleave
            drops = (model := structure.transformer) and (model.dropout or model.attention.dropout)
            lacks["ep_overlap with full recomputation and dropout"] = recipe.recompute == "block" and drops
        if "dispatcher" in asked:
            lacks["deepep without ep"] = recipe.ep == 1
        if pipeline.splits_backward:
            lacks[f"schedule {pipeline.name}"] = (is_unknown := pipeline.name not in software.schedules)
            is_plain = kernels_for(pipeline.name, software) == options.kernels and recipe.recompute in (None, "none")
            lacks[f"{pipeline.name} with fused kernels or recomputation"] = not (is_unknown or is_plain)
            has_rounds = pipeline.only_interleave or can_interleave(recipe.pp, pipeline.microbatches)
            lacks[f"{pipeline.name} unless the microbatches make equal rounds"] = not (is_unknown or has_rounds)
        if options.cuda_graphs:
            lacks["CUDA graph of a step with experts"] = self.captures and structure.experts
            lacks["CUDA graph of a pipeline"] = software.captures_simple_steps and recipe.pp > 1
            lacks["setting for CUDA graphs"] = not self.captures
        return lacks

    def _lacks(self, recipe: Recipe, structure: ModelStructure) -> Mapping[str, object]:
        tp, pp, cp, way = recipe.tp, recipe.pp, recipe.cp, recipe.context_way(structure.key_heads)
        return {
            **{
                f"{kind}_plan for the model's class": has_class_plan(structure.graph.name, kind) is False
                for kind in self.needs_class_plans
                if getattr(recipe, kind) > 1
            },
            f"{recipe.recompute} recomputation": (recipe.recompute or "none") not in self.recompute,
            "recompute_layers": recipe.recompute_layers and not self.recomputes_some_layers,
            f"context parallelism by {way}": cp > 1 and self.cp_by and way not in self.cp_by,
            "sequence that 2 x cp x tp does not divide": cp > 1 and structure.seq % (2 * cp * tp),
            "sequence parallelism": recipe.sp and tp > 1 and not self.has_sp,
            f"{'whole' if recipe.whole_vocab else 'split'} vocabulary under tensor parallelism": tp > 1
            and recipe.whole_vocab == self.splits_vocabulary,
            "interleaving": recipe.interleave > 1 and self.zero_in_pipelines and not self.interleaves,
            "stage without a layer": pp > 1
            and not self.has_stages_without_layers
            and (0 in (recipe.stages or ()) or pp > structure.blocks.layers),
            "tied embeddings in a pipeline": pp > 1 and not self.ties_across_stages and structure.ties_embeddings,
            "pipeline with fewer microbatches than ranks": self.fills_its_pipeline
            and recipe.microbatches(structure.batch) < pp,
            f"etp={recipe.etp}": not self.has_etp and recipe.expert_tp != recipe.changed(etp=None).expert_tp,
            "experts that tensor parallelism splits": structure.experts
            and recipe.ep > 1 < recipe.expert_tp
            and not self.splits_an_expert,
            "expert parallelism for this type of model": recipe.ep > 1
            and self.expert_presets
            and (types := {each.model_type for each in _config_classes(structure.graph.name)})
            and types.isdisjoint(self.expert_presets),
            "expert parallelism beside tensor parallelism": recipe.ep > 1 < tp and not self.splits_experts_beside_tp,
            "experts with biases that tensor parallelism splits": structure.experts
            and recipe.expert_tp > 1
            and not self.splits_experts_with_biases
            and structure.transformer
            and any(each.expert.has_biases for each in structure.transformer.mixtures),
            "experts under tensor parallelism without sp": structure.experts
            and self.needs_sp_for_experts
            and tp > 1
            and not recipe.sp,
        }


def _but_activations(kinds: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(each for each in kinds if each != "activations")


@functools.cache
def _config_classes(name: str) -> tuple[Any, ...]:
    """There are none unless the model is named after a class of transformers, and that is installed."""
    if not (name[:1].isupper() and name.isidentifier() and importlib.util.find_spec("transformers")):
        return ()
    config = getattr(getattr(importlib.import_module("transformers"), name, None), "config_class", None)
    return (config, *config.sub_configs.values()) if config else ()


def has_class_plan(name: str, kind: str) -> bool | None:
    """None if the class is not known."""
    found = [getattr(each, f"base_model_{kind}_plan", None) for each in _config_classes(name)]
    return any(found) if found else None


_TARGETS = (
    Target(
        "megatron", "megatron-core 0.21.0",
        zero=(0, 1, 2, 3), hybrid=(1, 2, 3), zero_in_pipelines=(0, 1), zero_with_cp=(0, 1, 2, 3),
        zero_with_ep=(0, 1, 2, 3), zero_with_sgd=(0,), recompute=("none", "cheap", "selective", "block"),
        rough_recompute=("cheap", "selective"), recomputes_some_layers=True, cp_by=("heads", "keys", "ring"),
        has_sp=True,
        interleaves=True, has_stages_without_layers=True, needs_sp_for_experts=True, builds_the_model=True,
        splits_experts_with_biases=False, chunks_the_loss=False, has_etp=True, precisions=NARROW, captures=True,
    ),
    Target(
        "torchtitan", "torchtitan 0.3.0",
        zero=(0, 2, 3), hybrid=(1, 2, 3), zero_in_pipelines=(0, 1), zero_with_cp=(1, 2, 3), zero_with_ep=(1, 2, 3),
        zero_with_accumulation=(3,), cp_by=("keys",), has_sp=True, interleaves=True, has_stages_without_layers=True,
        ties_across_stages=False, fills_its_pipeline=True, splits_an_expert=False, needs_fused_attention=True,
        zero_with_sgd=(), narrow_gradients=False, dtypes=("bf16", "f32"), captures=True,
        precisions=("fp8", "mxfp8"), narrows_experts=False,
    ),
    Target(
        "deepspeed", "deepspeed 0.20.3",
        zero=(0, 1, 2, 3), zero_with_ep=(0, 1, 2), zero_with_wide_gradients=(1, 2, 3), splits_vocabulary=False,
        splits_experts_beside_tp=False, fuses=False,
        expert_presets=("mixtral", "qwen2_moe", "qwen3_moe", "qwen3_5_moe_text", "deepseek_v2", "deepseek_v3"),
        optimizers=("adam", "adam8bit", "muon", "sgd", "none"), zero_without_master_weights=(1, 2, 3),
        zero_with_lora=(0, 1, 2, 3), zero_with_codes={"nf4": (0, 1, 2, 3), "int8": (0, 1, 2)},
        zero_with_offload={("optimizer",): (2, 3), ("parameters",): (3,), ("optimizer", "parameters"): (3,)},
    ),
    Target(
        "transformers", "transformers 5.27.1",
        zero=(0, 3), hybrid=(3,), zero_with_ep=(3,), zero_with_wide_gradients=(), splits_vocabulary=False,
        splits_an_expert=False, dtypes=("bf16", "f32"), needs_class_plans=("tp", "ep"),
        optimizers=("adam", "adam8bit", "adafactor", "sgd", "none"), zero_with_master_weights=(3,),
        zero_without_master_weights=(0, 3), zero_with_lora=(0, 3), zero_with_codes={"nf4": (0,), "int8": (0,)},
        zero_with_offload={("optimizer", "parameters"): (3,)}, offloads_checkpoints=True,
    ),
    Target(
        "paddle-parallelize", "paddlepaddle 3.3.1",
        zero=(0, 1, 2, 3), zero_in_pipelines=(0, 1), recompute=("none",), fills_its_pipeline=True,
        fuses=False, chunks_the_loss=False,
    ),
)  # fmt: skip
TARGETS = {each.name: each for each in _TARGETS}
