"""A plan's strategy, in the words that engineers use."""

import bisect
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from shardsat.pipeline.names import PLAIN
from shardsat.pipeline.schedules import SCHEDULES
from shardsat.planning.building import structure_of
from shardsat.plans.plan import Plan
from shardsat.plans.records import PlannedOp
from shardsat.report.folding import ranges
from shardsat.report.tables import printable
from shardsat.rules.ops import OPS
from shardsat.rules.ops.definition import Trait
from shardsat.sharding.layout import Layout
from shardsat.step.adapters import lora_of
from shardsat.step.fine_tuning import codes_of
from shardsat.step.fusion import Kernels
from shardsat.step.throughput import tokens
from shardsat.step.weights import WeightRoles

# With less than this share of the weights, a way to store them is only the usual one.
_NEARLY_ALL = 0.9
_MOST_COUNTS, _MOST_MODULES = 8, 16


def strategy_lines(plan: Plan) -> list[str]:
    """The pipeline and the microbatches; and then how a stage is split, and what is recomputed."""
    reader = _Reader(plan)
    schedule = ", ".join(filter(None, (_pipeline(plan), reader.microbatches())))
    splits = "; ".join(filter(None, (reader.parallelism(), *reader.recomputation())))
    fine_tuning = _fine_tuning(plan)
    return list(filter(None, (schedule, f"in a stage: {splits}" if plan.pipeline else splits, *fine_tuning)))


def _fine_tuning(plan: Plan) -> Iterator[str]:
    if lora := lora_of(plan.graph):
        layers = ", ".join(dict.fromkeys(printable(each.rpartition(".")[2]) for each in lora.modules[:_MOST_MODULES]))
        yield f"LoRA of rank {lora.rank} on {layers}: {plan.trainable_parameters:,} parameters are trained"
    kept = [f"frozen linear weights in {codes}" for codes in [codes_of(plan.graph)] if codes]
    names = {"optimizer": "gradients and optimizer state", "parameters": "weights", "activations": "saved activations"}
    kept += [f"on the host: {', '.join(names[each] for each in plan.options.offload)}"] * bool(plan.options.offload)
    yield "; ".join(kept)


def _pipeline(plan: Plan) -> str:
    if plan.pipeline is None:
        return ""
    layers = [stage.layers for stage in plan.pipeline.stages]
    runs = [(count, len(list(run))) for count, run in itertools.groupby(layers)]
    if len(runs) == 1:
        counts = f"{_counted(layers[0], 'layer')} each"
    elif len(layers) > _MOST_COUNTS:
        counts = f"{', '.join(f'{times} x {count}' if times > 1 else str(count) for count, times in runs)} layers"
    else:
        counts = f"{', '.join(map(str, layers))} layers"
    chunks = f" of {plan.pipeline.interleave} interleaved chunks" if plan.pipeline.interleave > 1 else ""
    chunks = "" if SCHEDULES[name := plan.options.schedule].only_interleave else chunks
    return f"{plan.pipeline.ranks} pipeline stages{chunks}{f' under {name}' * (name != PLAIN)} ({counts})"


def _counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count} {noun}{plural * (count != 1)}"


class _Reader:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._parsed = functools.cache(Layout.parse)
        self._mesh = plan.mesh.without(plan.pipeline.axis if plan.pipeline else None)
        self._structure = structure_of(plan.graph, plan.mesh.devices, plan.options)
        self._program = self._structure.forward
        self._makers = {name: step for step in self._program.steps for name in step.node.outputs}
        self._weights = set(plan.graph.parameters)
        self._of_experts = set(WeightRoles(self._program).experts)
        self._votes: dict[str, Counter[str]] = defaultdict(Counter)
        """For each axis, the FLOPs outside the experts by what it splits in them."""
        self._expert_votes: dict[str, Counter[str]] = defaultdict(Counter)
        for op in plan.ops:
            if op.phase == "forward":
                self._read(op)
        self._roles = {axis: self._role(axis) for axis in self._mesh.splitting_axes}

    def _read(self, op: PlannedOp) -> None:
        # A later chunk's copy of a weight has the chunk's number after its name.
        names = [(name, name.rpartition("@")[0]) for name in op.inputs]
        are_weights = [not self._weights.isdisjoint(each) for each in names]
        is_of_experts = any(not self._of_experts.isdisjoint(each) for each in names)
        traits, step = OPS[op.op].traits, self._makers.get(op.outputs[0])
        if are_weights and all(are_weights):
            self._weights.update(op.outputs)
            self._of_experts.update(op.outputs if is_of_experts else ())
        elif step and traits & Trait.ATTENTION:
            for dim, axes in enumerate(self._parsed(op.operands[0]).dims):
                for axis in axes:
                    self._votes[axis][("sequences", "queries", "heads", "heads")[dim]] += step.node.signature.flops
        elif step and traits & (Trait.PRODUCT | Trait.EXPERTS) and any(are_weights):
            by_operand = list(zip(are_weights, map(self._parsed, op.operands), strict=True))
            weight, other = (
                {axis for own, each in by_operand if own is wanted for axis in each.split_axes}
                for wanted in (True, False)
            )
            sharing = weight & other & set(self._parsed(op.results[0]).split_axes)
            if traits & Trait.EXPERTS:
                sharing = {axis for own, each in by_operand if own for axis in each.dims[0]}
            votes = self._expert_votes if is_of_experts or traits & Trait.EXPERTS else self._votes
            for axis in weight | other:
                splits = "tokens" if axis not in weight else "experts" if axis in sharing else "weights"
                votes[axis][splits] += step.node.signature.flops

    def _in_experts(self, splits: str) -> list[str]:
        """The axes that mostly split that in the experts' products."""
        votes = self._expert_votes
        return [axis for axis in self._roles if 2 * votes[axis][splits] > votes[axis].total()]

    def _role(self, axis: str) -> str:
        """Outside the experts."""
        votes = self._votes[axis]
        if votes["weights"] > votes["tokens"]:
            is_scattered = any(
                (each.kind, each.phase) == ("reduce_scatter", "forward") and axis in each.axes
                for each in self._plan.collectives
            )
            return "tensor and sequence" if is_scattered else "tensor"
        if not votes["tokens"]:
            return ""
        in_attention = max(("sequences", "queries", "heads"), key=votes.__getitem__)
        return "data" if in_attention == "sequences" else in_attention

    def _axes(self, *roles: str) -> list[str]:
        return [axis for axis, role in self._roles.items() if role in roles]

    def microbatches(self) -> str:
        count = int(self._plan.options.microbatches)
        if count == 1 and self._plan.pipeline is None:
            return ""
        batch = self._structure.batch * self._structure.has_batch
        size, rest = divmod(batch, count * self._mesh.pieces(self._axes("data")))
        each = (
            f" of {_counted(size, 'sequence' if tokens(self._plan.graph) else 'example')}" if size and not rest else ""
        )
        return _counted(count, "microbatch", "es") + each

    def parallelism(self) -> str:
        pieces, tensor = self._mesh.pieces, self._axes("tensor and sequence", "tensor")
        experts, within = self._in_experts("experts"), self._in_experts("weights")
        degrees = {
            "tensor and sequence parallel over {}": self._axes("tensor and sequence"),
            "tensor parallel over {}": self._axes("tensor"),
            "expert parallel over {}": experts,
            "each expert split over {}": within if within != tensor or experts else [],
            "each expert whole": tensor if self._of_experts and not within else [],
            "context parallel over {} by heads": self._axes("heads"),
            "context parallel over {} by gathered keys": self._axes("queries"),
            "data parallel over {}": self._axes("data"),
        }
        said = ", ".join(text.format(pieces(axes)) for text, axes in degrees.items() if axes)
        idle = [axis for axis in self._axes("") if not self._expert_votes[axis].total()]
        unsplit = f"no product is split over {', '.join(idle)}" if idle and self._weights else ""
        return ", ".join(filter(None, (said + self._storage(), unsplit))) or "no tensor is split" * (
            self._mesh.devices == 1
        )

    def _storage(self) -> str:
        """The experts have an optimizer group of their own: the devices that hold the same ones."""
        parameters, copies = self._plan.graph.parameters, self._in_experts("tokens")
        of_experts = [name for name in parameters if name in self._of_experts]
        rest = [name for name in parameters if name not in of_experts]
        dense, share = self._zero(rest, self._axes("data", "heads", "queries"))
        own, own_share = self._zero(of_experts, copies) if copies else (dense, share)
        if own != dense:
            return f" with {own or 'no ZeRO'} for the experts and {dense or 'no ZeRO'} for the rest"
        return f" with {dense}{' for most weights' * (min(share, own_share) < _NEARLY_ALL)}" * bool(dense)

    def _zero(self, parameters: list[str], copies: list[str]) -> tuple[str, float]:
        """The stage and the group that most of these weights have, and their share. The axes could hold copies."""
        plan = self._plan
        ways: Counter[tuple[int, int]] = Counter()
        for name in parameters:
            split = [
                self._mesh.pieces(axis for axis in layout.split_axes if axis in copies) if layout else 1
                for layout in (plan.tensors.get(name + role) for role in (":optimizer", ":grad", ""))
            ]
            stage = max((stage for stage, pieces in enumerate(split, 1) if pieces > 1), default=0)
            ways[stage, split[stage - 1]] += plan.graph.types[name].elements
        (stage, group), elements = max(ways.items(), key=lambda item: item[1], default=((0, 1), 0))
        groups = f" in groups of {group}" * (group < self._mesh.pieces(copies))
        return f"ZeRO-{stage}{groups}" * bool(stage), elements / max(1, ways.total())

    def recomputation(self) -> Iterator[str]:
        """What a fused kernel never wrote is always made again, and goes unsaid."""
        if not self._plan.recomputed or self._plan.options.recompute == "none":
            return
        blocks, weights = self._structure.blocks, self._program.weight_like()
        is_fused = self._plan.options.kernels == "fused"
        unwritten = Kernels(replace(self._program, borders=blocks.starts)).unwritten if is_fused else set()
        layers: dict[str, set[int]] = {"products": set(), "attention": set(), "cheap ops": set()}
        every_layer = set(range(blocks.layers))
        for node, _, origin in filter(None, map(self._makers.get, set(self._plan.recomputed) - unwritten)):
            applies_weight = node.has(Trait.PRODUCT | Trait.EXPERTS) and not weights.isdisjoint(node.inputs)
            kind = (
                "products"
                if applies_weight
                else "attention"
                if node.has(Trait.PRODUCT | Trait.ATTENTION)
                else "cheap ops"
            )
            layers[kind] |= {bisect.bisect(blocks.starts, origin) - 1 - blocks.opens} & every_layer
        by_layers: dict[str, list[str]] = defaultdict(list)
        for kind, own in layers.items():
            if own:
                by_layers[f"layer{'s' * (len(own) > 1)} {ranges(own)}"].append(kind)
        for where, kinds in by_layers.items():
            yield f"{' and '.join(filter(None, (', '.join(kinds[:-1]), kinds[-1])))} recomputed in {where}"
