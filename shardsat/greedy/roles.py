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
    experts: Axes = ()
    """Those of the other axes that split the experts, in place of what they split elsewhere."""
    expert_tensor: Axes | None = None
    """Those that split each expert, likewise. By default they are the remaining tensor axes."""
    gathers_keys: bool = False
    """Whether the context axes split attention by its queries even where they could split its heads."""
    whole_vocabulary: bool = False
    """Whether the tensor axes leave the embedding and the output layer whole."""

    @property
    def needs_co_sharding(self) -> bool:
        return self.co_shard and max(len(self.data), len(self.tensor)) > 1


class Storage(NamedTuple):
    """How things are kept between ops. ZeRO shards the optimizer's state, then gradients too, and then weights too."""

    zero: int = 0
    shards: Axes = ()
    regathers: bool = False
    """Whether activations are saved as they are held, where a gathered copy could be kept instead."""
    expert_shards: Axes = ()
    """Further axes for the experts, whose optimizer has a group of its own."""


def name_of(roles: Roles, storage: Storage) -> str:
    joiner = "*" if roles.co_shard else ", "
    sharing = roles.data + roles.context
    data = f"{_STAGE_NAMES[storage.zero]} ({joiner.join(sharing)})"
    if storage.zero and storage.shards != sharing:
        data = f"hybrid sharded ({joiner.join(storage.shards)} of {joiner.join(sharing)})"
    tensor = f"tensor{' and sequence' if roles.sequence else ''} parallel ({'*'.join(roles.tensor)})"
    name = " + ".join(text for text, axes in ((data, sharing), (tensor, roles.tensor)) if axes)
    name += f" + expert parallel ({'*'.join(roles.experts)})" if roles.experts else ""
    name += f" + {_STAGE_NAMES[storage.zero]} of experts" if storage.zero and not sharing else ""
    return f"{name}, lean" if storage.regathers else name


def standard_roles(mesh: Mesh, experts: int = 0) -> list[Roles]:
    """Tensor parallelism gets no axis, any one, or a run of the innermost; data parallelism gets the rest.

    The usual winners come first. That many `experts` are split over the innermost data axis, or the tensor axes.
    """
    axes, found = mesh.splitting_axes, []
    runs = [axes[cut:] for cut in range(len(axes), -1, -1)]
    for tensor in dict.fromkeys([axes[1:][-1:], *runs, *((axis,) for axis in axes)]) if axes else ():
        data = tuple(axis for axis in axes if axis not in tensor)
        found += [Roles(data, tensor, sequence) for sequence in ((True, False) if tensor else (False,))]
        if len(data) > 1 >= len(tensor):
            found.append(Roles(data, tensor, sequence=False, co_shard=False))
    splitting = [
        roles._replace(experts=axes)
        for roles in found
        for axes in (roles.data[-1:], roles.tensor)
        if experts and axes and experts % mesh.pieces(axes) == 0
    ]
    return splitting + found


def standard_storages(roles: Roles, train: bool) -> list[Storage]:
    stages = ((1, 2, 3) if train else (3,)) if roles.data else ()
    found = [Storage(), *(Storage(zero, roles.data) for zero in stages)]
    found += [Storage(3, roles.data[cut:]) for cut in range(1, len(roles.data))]
    return found + [each._replace(regathers=True) for each in found if roles.sequence and train]
