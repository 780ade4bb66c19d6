"""The arguments of one call of a planned module: how they are told from another call's, and what ranks must share."""

import hashlib
import inspect
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import distributed
from torch.distributed.tensor import DTensor, Shard
from torch.utils import _pytree

from shardsat.base.errors import InputError
from shardsat.runtime.kernels.library import Array
from shardsat.torch.cluster import Cluster, local

_PLAIN = (bool, int, float, str, type(None), torch.dtype)
_OF_ALL_MODULES = vars(torch.nn.Module()).keys() - {"training"}
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
# Ranks compare this many checksums. Further tensors are added to them.
_SLOTS = 16
# Transformers' name for the count that a loss is divided by. Each rank's share has its own.
_COUNT = "num_items_in_batch"


class Call(NamedTuple):
    leaves: list[Any]
    paths: list[str]
    form: Any

    @staticmethod
    def of(signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        """Keywords take the signature's order, so that it makes no difference in which order they were given."""
        names = list(signature.parameters)
        kwargs = dict(sorted(kwargs.items(), key=lambda item: names.index(item[0]) if item[0] in names else len(names)))
        kinds = [each.kind for each in signature.parameters.values()]
        positional = [name for name, kind in zip(names, kinds, strict=True) if kind < inspect.Parameter.VAR_POSITIONAL]
        found, form = _pytree.tree_flatten_with_path((args, kwargs))

        def path(keys: Any) -> str:
            name = getattr(keys[1], "key", None) or dict(enumerate(positional)).get(keys[1].idx, f"args_{keys[1].idx}")
            return f"{name}{_pytree.keystr(keys[2:])}"

        return Call([leaf for _, leaf in found], [path(keys) for keys, _ in found], form)

    @property
    def tensors(self) -> dict[str, Array]:
        """An empty tensor is no input of a graph."""
        pairs = zip(self.paths, self.leaves, strict=True)
        return {path: leaf for path, leaf in pairs if torch.is_tensor(leaf) and leaf.numel()}

    @property
    def description(self) -> str:
        """All of it that a captured graph depends on."""
        return ", ".join(f"{path}={_described(leaf)}" for path, leaf in zip(self.paths, self.leaves, strict=True))

    def with_tensors(self, tensors: dict[str, Array]) -> "Call":
        return self._replace(leaves=[tensors.get(*each) for each in zip(self.paths, self.leaves, strict=True)])

    def shares(self) -> list[str]:
        """The tensors that have the first one's batch, and their count of labels."""
        plain = {path: each for path, each in self.tensors.items() if not isinstance(each, DTensor)}
        batch = next((len(each) for each in plain.values() if each.ndim), None)
        return [path for path, each in plain.items() if path == _COUNT or each.shape[:1] == (batch,)]


def _described(leaf: Any) -> str:
    if torch.is_tensor(leaf):
        return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}{' with a gradient' * leaf.requires_grad}"
    return repr(leaf) if isinstance(leaf, _PLAIN) else type(leaf).__name__


def settings_of(module: Any) -> Hashable:
    """All of a module that tracing takes as fixed: modes, plain attributes, constants and hooks."""
    seen: set[int] = set()

    def fixed(values: dict[str, Any], is_nested: bool) -> Iterator[Hashable]:
        for value in (value for key, value in values.items() if key not in _OF_ALL_MODULES):
            if isinstance(value, _PLAIN):
                yield repr(value) if value != value else value
            elif torch.is_tensor(value):
                yield id(value), value.is_inference() or value._version
            elif hasattr(value, "__dict__") and not (is_nested or callable(value) or id(value) in seen):
                seen.add(id(value))  # Such as a config, which many parts share.
                yield from fixed(vars(value), True)

    return tuple(
        (
            *fixed(vars(part), False),
            *(each is not None and each.requires_grad for each in part._parameters.values()),
            *(getattr(each, "shape", None) for each in part._buffers.values()),
            *(() if part is module else (*part._forward_pre_hooks, *part._forward_hooks, *part._backward_hooks)),
        )
        for part in module.modules()
    )


def agree(cluster: Cluster, call: Call, mode: str, own: list[str], choice: int) -> int:
    """Raises InputError unless all ranks make the same call, but for `own`. Returns the first rank's choice."""
    tensors = {path: each for path, each in call.tensors.items() if path not in own}
    digest = int.from_bytes(hashlib.sha256(f"{call.description}{mode}".encode()).digest()[:7])
    told = torch.tensor([choice, digest] + [0] * 2 * _SLOTS, device=cluster.device)
    for at, tensor in enumerate(tensors.values()):
        told[2 + 2 * (at % _SLOTS)] += _block_number(tensor) << (at // _SLOTS % 3 * 20)
        told[3 + 2 * (at % _SLOTS)] += _checksum(local(tensor)).to(cluster.device)
    heard = told.new_empty((len(cluster.ranks), len(told)))
    distributed.all_gather_single(heard.view(-1), told, cluster.everyone)
    rows = dict(zip(sorted(cluster.ranks), heard.tolist(), strict=True))
    if len({row[1] for row in rows.values()}) > 1:
        raise InputError(
            f"the ranks call the module in different ways. Rank {distributed.get_rank()} gave {call.description}, "
            f"{mode}. Give every rank the same arguments and shapes: pad all shares to one length."
        )
    for slot, path in enumerate(list(tensors)[:_SLOTS]):
        first: dict[int, tuple[int, int]] = {}
        for rank, row in rows.items():
            other, checksum = first.setdefault(row[2 + 2 * slot], (rank, row[3 + 2 * slot]))
            if checksum != row[3 + 2 * slot]:
                raise InputError(
                    f"ranks {other} and {rank} gave different values for {path!r}, and must give the same. Seed the "
                    "ranks' data alike, or call parallelize with own_share=True if each loads a share of the batch."
                )
    return int(rows[cluster.ranks[0]][0])


def _block_number(tensor: Array) -> int:
    """Equal on the ranks that must have the same values."""
    number = 0
    for dim, placement in enumerate(getattr(tensor, "placements", ())):
        if not placement.is_replicate():
            number = number * tensor.device_mesh.size(dim) + tensor.device_mesh.get_local_rank(dim)
    return number


def _checksum(tensor: Array) -> Array:
    """Of its bits. It changes if rows or columns change places."""
    if not tensor.numel():
        return torch.zeros((), dtype=torch.int64)
    rows = tensor.contiguous().view(tensor.shape[:1].numel(), -1).view(_INTEGERS[tensor.element_size()])
    sums = torch.cat([rows.sum(0), rows.sum(1)])
    return (sums * torch.arange(1, len(sums) + 1, device=sums.device) ** 2).sum()


def joined(cluster: Cluster, call: Call, own: list[str]) -> Call:
    """The call on the whole batch, from each rank's share."""
    tensors, mesh = call.tensors, cluster.whole
    for path in own:
        share = tensors[path].to(cluster.device)
        if path == _COUNT:
            distributed.all_reduce(total := share.clone(), group=cluster.everyone)
            tensors[path] = total
        else:
            spread = DTensor.from_local(share, mesh, [Shard(0)] * mesh.ndim)
            tensors[path] = _scaled_gradient(spread, len(cluster.ranks))
    return call.with_tensors(tensors)


def own_rows(cluster: Cluster, output: Array) -> Array:
    """This rank's share of an output. As under DDP, the ranks' losses on their shares are averaged."""
    mesh = cluster.whole
    spread = output if isinstance(output, DTensor) else DTensor.from_local(output, mesh)
    return _scaled_gradient(spread.redistribute(mesh, [Shard(0)] * mesh.ndim).to_local(), 1 / len(cluster.ranks))


def _scaled_gradient(tensor: Array, factor: float) -> Array:
    if tensor.requires_grad:
        tensor.register_hook(lambda gradient: gradient * factor)
    return tensor
