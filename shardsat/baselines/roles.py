"""What each mesh axis does in one of the standard ways to shard a model, and all those ways for a given mesh."""

from typing import NamedTuple

from shardsat.sharding.layout import Axes
from shardsat.sharding.mesh import Mesh

_STAGE_NAMES = ("data parallel", "ZeRO-1", "ZeRO-2", "fully sharded")


class Roles(NamedTuple):
    """How the ops run."""

    data: Axes
    tensor: Axes
    sequence: bool
    """Whether the tensor axes split the tokens between one pair of weights and the next."""
    co_shard: bool = True
    """Whether the data axes all split the batch. If not, the later ones take the dims after it."""
    context: Axes = ()

    @property
    def needs_co_sharding(self) -> bool:
        return self.co_shard and max(len(self.data), len(self.tensor)) > 1


class Storage(NamedTuple):
    """How things are kept between ops. ZeRO shards the optimizer's state, then gradients too, and then weights too."""

    zero: int = 0
    shards: Axes = ()
    regathers: bool = False
    """Whether activations are saved as they are held, where a gathered copy could be kept instead."""


def name_of(roles: Roles, storage: Storage) -> str:
    joiner = "*" if roles.co_shard else ", "
    data = f"{_STAGE_NAMES[storage.zero]} ({joiner.join(roles.data)})"
    if storage.zero and storage.shards != roles.data:
        data = f"hybrid sharded ({joiner.join(storage.shards)} of {joiner.join(roles.data)})"
    tensor = f"tensor{' and sequence' if roles.sequence else ''} parallel ({'*'.join(roles.tensor)})"
    name = " + ".join(text for text, axes in ((data, roles.data), (tensor, roles.tensor)) if axes)
    return f"{name}, lean" if storage.regathers else name


def standard_roles(mesh: Mesh) -> list[Roles]:
    """Tensor parallelism gets no axis, any one, or a run of the innermost; data parallelism gets the rest.

    The usual winners come first.
    """
    axes, found = mesh.splitting_axes, []
    runs = [axes[cut:] for cut in range(len(axes), -1, -1)]
    for tensor in dict.fromkeys([axes[1:][-1:], *runs, *((axis,) for axis in axes)]) if axes else ():
        data = tuple(axis for axis in axes if axis not in tensor)
        found += [Roles(data, tensor, sequence) for sequence in ((True, False) if tensor else (False,))]
        if len(data) > 1 >= len(tensor):
            found.append(Roles(data, tensor, sequence=False, co_shard=False))
    return found


def standard_storages(roles: Roles, train: bool) -> list[Storage]:
    stages = ((1, 2, 3) if train else (3,)) if roles.data else ()
    found = [Storage(), *(Storage(zero, roles.data) for zero in stages)]
    found += [Storage(3, roles.data[cut:]) for cut in range(1, len(roles.data))]
    return found + [each._replace(regathers=True) for each in found if roles.sequence and train]
