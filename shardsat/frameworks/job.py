"""What a framework's settings say about a job."""

from dataclasses import dataclass, field
from typing import Any

from shardsat.base.errors import InputError
from shardsat.recipes.recipe import Recipe
from shardsat.step.structure import ModelStructure


@dataclass
class RunningJob:
    software: str
    recipe: dict[str, Any]
    """Keys of a recipe, but for `dp`, which takes the devices that are left."""
    devices: int | None = None
    batch: int | None = None
    seq: int | None = None
    dtype: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    microbatches: int | None = None
    copies: int = 1
    """Of what ZeRO shards. More than one is hybrid sharding."""
    unmodelled: list[str] = field(default_factory=list)
    """Settings that may change the price, and that the recipe leaves out."""

    def batch_on(self, devices: int | None) -> int | None:
        """The frameworks take one pass a step where nothing says more."""
        if self.batch or not (devices := devices or self.devices) or not self.recipe["micro_batch"]:
            return self.batch
        return int(self.replicas(devices) * self.recipe["micro_batch"] * (self.microbatches or 1))

    def replicas(self, devices: int) -> int:
        tp, pp, cp = (self.recipe.get(key) or 1 for key in ("tp", "pp", "cp"))
        if devices % (tp * pp * cp):
            raise InputError(
                f"tp x pp x cp is {tp} x {pp} x {cp} = {tp * pp * cp}, which does not divide {devices} devices. "
                "Check --devices."
            )
        return devices // (tp * pp * cp)

    def for_model(self, recipe: Recipe, structure: ModelStructure) -> Recipe:
        """The recipe as the framework would run it on this model. Raises InputError if it would not."""
        return recipe

    def buffer_bytes(self, structure: ModelStructure) -> int | None:
        """None if they are those of the software's record."""
        return None

    def differences(self, structure: ModelStructure) -> list[str]:
        """Between the model that the file describes and this one."""
        return []
