"""A plan as the frameworks see it: degrees, stages and a batch."""

import warnings
from dataclasses import dataclass

from shardsat.base.errors import Notice
from shardsat.plans.plan import Plan
from shardsat.recipes.recipe import Recipe
from shardsat.recipes.targets import TARGETS
from shardsat.step.structure import ModelStructure
from shardsat.step.transformer.parts import Transformer


@dataclass(frozen=True)
class Launch:
    plan: Plan
    target: str
    recipe: Recipe
    """With nothing left open: it has its microbatch size, its recomputation and, in a pipeline, its stages."""
    structure: ModelStructure

    @property
    def model(self) -> Transformer | None:
        return self.structure.transformer

    @property
    def release(self) -> str:
        return TARGETS[self.target].release

    @property
    def micro_batch(self) -> int:
        return self.recipe.micro_batch or 1

    @property
    def microbatches(self) -> int:
        return self.recipe.microbatches(self.structure.batch)

    @property
    def shards(self) -> int:
        """The devices that ZeRO shards over, and 1 with no ZeRO."""
        return (self.recipe.zero_group or self.recipe.dp * self.recipe.cp) if self.recipe.zero else 1

    @property
    def zero(self) -> int:
        return self.recipe.effective_zero

    @property
    def dtype(self) -> str:
        return self.structure.dtype

    @property
    def has_unusual_attention(self) -> bool:
        """Whether transformers' usual attention would need a mask or its scores, which the plan does not hold."""
        attentions = (node.attrs for node in self.plan.graph.nodes if node.op == "flash_attention")
        return any(0 < (each["window"] or 0) < self.structure.seq or each["has_sinks"] for each in attentions)

    def description(self) -> list[str]:
        """Lines for a comment. They hold no text of the user's, and no quote."""
        recipe, model = self.recipe, self.model
        lines = [
            f"Settings from a shardsat plan, checked against {self.release}.",
            f"Recipe {self.plan.recipe}, on {recipe.devices} devices. Modelled step: {self.plan.step_seconds:.4g} s.",
            f"Batch: {self.structure.batch} sequences of {self.structure.seq} = {recipe.dp} replicas x "
            f"{self.microbatches} microbatches x {self.micro_batch}.",
        ]
        if model:
            sizes = (f"{name.replace('_', ' ')} {size}" for name, size in model.sizes().items() if size)
            lines.append(f"Model: {', '.join(sizes)}.")
        return lines

    def record(self) -> dict[str, object]:
        """The same, for a JSON file."""
        return {
            "checked_against": self.release,
            "recipe": self.plan.recipe,
            "devices": self.recipe.devices,
            "modelled_step_seconds": self.plan.step_seconds,
            "batch": self.structure.batch,
            "seq": self.structure.seq,
            "gradient_checkpointing": self.recipe.recompute == "block",
            "model": self.model and self.model.sizes(),
        }

    def note(self, text: str) -> None:
        warnings.warn(f"{self.target} {text}", Notice, stacklevel=2)
