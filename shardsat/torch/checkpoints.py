"""State dicts that hold the model's own shapes, and that load whatever plan, or none, they were saved under."""

import functools
import sys
from typing import Any

import torch
from torch import distributed
from torch.distributed.tensor import Shard, distribute_tensor

from shardsat.runtime.kernels.library import Array
from shardsat.torch.cluster import Cluster, as_bytes, local, whole
from shardsat.torch.padding import unpadded
from shardsat.torch.weights import Weights


class Checkpoints:
    def __init__(self, module: Any, weights: Weights) -> None:
        self._weights = weights
        self._lent: list[tuple[str, Any, int]] = []
        """The copies that state dicts got in place of padded weights, each with its version at the time."""
        # Made now, since it takes all ranks, and later only the stages with padded weights ask for it.
        self._stage = weights.cluster.along(weights.cluster.mesh.names)[0] if weights.program.padded else None
        module.register_state_dict_post_hook(functools.partial(self._on_save))
        module.register_load_state_dict_pre_hook(self._on_load)
        if "transformers" in sys.modules and isinstance(module, sys.modules["transformers"].PreTrainedModel):
            module.save_pretrained = functools.partial(self._save_pretrained, module)

    def _on_save(self, _: Any, state: dict[str, Any], prefix: str, __: Any) -> None:
        self.take_back()
        for path, name in self._weights.paths.items():
            if name in self._weights.program.padded and prefix + path in state and not state[prefix + path].is_meta:
                copy = state[prefix + path] = without_padding(self._weights, name, state[prefix + path])
                self._lent.append((name, copy, local(copy)._version))

    def _on_load(self, _: Any, state: dict[str, Any], prefix: str, *__: Any) -> None:
        weights, self._lent = self._weights, []
        for path, name in weights.paths.items():
            if name not in weights.here:
                state.pop(prefix + path, None)
            elif getattr(state.get(prefix + path), "shape", None) in (weights.shapes[name], weights[name].shape):
                state[prefix + path] = weights.stored(name, state[prefix + path], weights.terminals[name])

    def take_back(self) -> None:
        """A checkpoint is often loaded by writing into a state dict, which for a padded weight is only a copy."""
        weights, lent, self._lent = self._weights, self._lent, []
        if not lent:
            return
        cluster = weights.cluster
        written = torch.tensor([int(local(copy)._version != at) for _, copy, at in lent], device=cluster.device)
        distributed.all_reduce(written, group=self._stage)
        for (name, copy, _), is_written in zip(lent, written.tolist(), strict=True):
            if is_written:
                local(weights[name]).copy_(local(weights.stored(name, copy, weights.terminals[name])))

    def _save_pretrained(self, module: Any, *args: Any, **options: Any) -> None:
        """Every rank calls it, and the first writes whole weights."""
        weights, cluster = self._weights, self._weights.cluster
        by_name = {}
        for key, value in (options.pop("state_dict", None) or module.state_dict()).items():
            values = whole(value)
            if not any(cluster.place.values()):
                by_name[weights.paths.get(key, key)] = values.cpu()
        if cluster.across_stages and not any(cluster.place.values()):
            by_name = _at_first_stage(cluster, by_name)
        if cluster.is_first:
            state = by_name | {path: by_name[name] for path, name in weights.paths.items() if name in by_name}
            type(module).save_pretrained(module, *args, **options | {"state_dict": state, "is_main_process": True})
        distributed.barrier(cluster.everyone)


def _at_first_stage(cluster: Cluster, own: dict[str, Array]) -> dict[str, Array]:
    """All stages' tensors, on the host. They travel through the devices, so they go one at a time."""
    group, found = cluster.across_stages, dict(own)
    listed: list[Any] = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(listed, {name: (each.shape, each.dtype) for name, each in own.items()}, group)
    for stage, forms in list(enumerate(listed))[1:]:
        for name, (shape, dtype) in forms.items():
            if cluster.stage == stage:
                distributed.send(as_bytes(own[name].to(cluster.device).contiguous()), group=group, group_dst=0)
            elif cluster.stage == 0:
                arriving = torch.empty(shape, dtype=dtype, device=cluster.device)
                distributed.recv(as_bytes(arriving), group=group, group_src=stage)
                found[name] = arriving.cpu()
    return found


def without_padding(weights: Weights, name: str, tensor: Any) -> Any:
    """A DTensor in the shape that the model gave the parameter. It is a copy, split as evenly as that shape allows."""
    values, mesh = unpadded(weights.program, name, whole(tensor.detach())), weights.cluster.device_mesh
    return distribute_tensor(values.contiguous(), mesh, [Shard(0)] * mesh.ndim, src_data_rank=None)
