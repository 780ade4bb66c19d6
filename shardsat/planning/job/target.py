"""Under a target, the search covers the recipes that this framework can run, and nothing else."""

import itertools
from dataclasses import replace

from shardsat.base.errors import InputError
from shardsat.cost.software import SOFTWARE
from shardsat.recipes.recipe import Recipe
from shardsat.recipes.targets import TARGETS
from shardsat.sharding.mesh import Mesh
from shardsat.space.options import Options, switched_on, without_speed_ups
from shardsat.step.structure import ModelStructure

_DEGREES = ("pp", "dp", "cp", "tp")
_OVERLAPS = ("tp_overlap", "ep_overlap")


class TargetFilter:
    def __init__(self, structure: ModelStructure, where: Mesh | int, options: Options) -> None:
        self._structure, self._target, self._degrees = structure, TARGETS[str(options.target)], _degrees_of(where)
        if options.pins or options.tie_layers or options.objective != "time":
            flag = "--pin" if options.pins else "--tie-layers" if options.tie_layers else "--objective"
            raise InputError(f"--target looks for the fastest of a framework's recipes, and takes no {flag}. Drop one.")
        if not structure.has_batch:
            raise InputError("a framework splits a batch, and the model has no input with one. Leave out --target.")
        if lacks := list(self._target.model_faults(structure)):
            raise InputError(f"{options.target} has no {', and no '.join(lacks)}. Choose another --target, or none.")
        for key in switched_on(options):
            if key not in SOFTWARE[str(options.target)].speed_ups:
                raise InputError(f"{options.target} has no --{key.replace('_', '-')}. Leave out one of the two.")
        self.options = replace(options, pipeline=str(self._degrees["pp"])) if self._degrees else options
        self._unswitched = without_speed_ups(self.options)
        self._lacking: dict[str, None] = {}
        """What alone kept some recipe from being run."""

    @property
    def needs_layers(self) -> bool:
        """Whether every chunk has to have a layer."""
        return not self._target.has_stages_without_layers

    def variants(self, recipe: Recipe) -> list[Recipe]:
        """Those that it runs, with its overlaps on or off. The first is the quickest, and takes most memory."""
        if recipe.microbatches(self._structure.batch) == 1:  # The experts' traffic has no other to hide behind.
            recipe = recipe.changed(ep_overlap=False)
        switches = itertools.product(*({getattr(recipe, key): None, False: None} for key in _OVERLAPS))
        found = (recipe.changed(**dict(zip(_OVERLAPS, each, strict=True))) for each in switches)
        return [each for each in found if not any(self._target.faults(each, self._structure, self._unswitched))]

    def allows(self, recipe: Recipe, experts_anyhow: bool = False) -> bool:
        """Whether it runs one of the variants."""
        if any(getattr(recipe, key) != size for key, size in self._degrees.items()):
            return False
        if self.options.recompute == "auto" and recipe.recompute in self._target.rough_recompute:
            return False
        if recipe.tp > 1 and recipe.whole_vocab == self._target.splits_vocabulary:
            return False
        faults = list(self._target.faults(recipe.changed(ep_overlap=False), self._structure, self._unswitched))
        if experts_anyhow:
            return all("expert" in each for each in faults)
        self._lacking.update(dict.fromkeys(faults if len(faults) == 1 else ()))
        return not faults

    def refusal(self, devices: int) -> InputError:
        lacks = f" It has no {', and no '.join(list(self._lacking)[:3])}." if self._lacking else ""
        return InputError(
            f"{self.options.target} can run no recipe for this job on {devices} devices.{lacks} "
            "Change the devices, the batch or the options, or leave out --target."
        )


def _degrees_of(where: Mesh | int) -> dict[str, int]:
    if isinstance(where, int):
        return {}
    if strangers := [axis for axis in where.splitting_axes if axis not in _DEGREES]:
        raise InputError(
            f"with --target, a mesh's axes are degrees, and {strangers[0]!r} is none of {', '.join(_DEGREES)}. "
            f"Rename it, or give --devices {where.devices}."
        )
    return dict.fromkeys(_DEGREES, 1) | {axis: where.size(axis) for axis in where.splitting_axes}
