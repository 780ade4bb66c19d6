"""Making a transformers model take, while it is captured, the paths that it takes in training."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from torch.utils import _pytree
from transformers import masking_utils
from transformers.integrations import sdpa_attention

from shardsat.frontends.pytorch.transformers_experts import routed_forward
from shardsat.frontends.pytorch.transformers_scans import scan_forwards, scan_functions

# Only ever traced, so they need shapes and no kernels.
torch.library.define("shardsat::window_mask", "(Tensor positions, int window) -> Tensor")
torch.library.register_fake(
    "shardsat::window_mask", lambda positions, _: positions.new_empty((1, 1, *positions.shape * 2), dtype=torch.bool)
)
torch.library.define(
    "shardsat::attention",
    "(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float dropout_p, bool is_causal, float? scale, "
    "bool enable_gqa, float? soft_cap, Tensor? sinks) -> Tensor",
)
torch.library.register_fake(
    "shardsat::attention", lambda query, _, value, *__: query.new_empty((*query.shape[:3], value.shape[3]))
)

_USUAL_RAND = torch.rand


@contextlib.contextmanager
def training_paths(module: Any, arguments: Any, notes: list[str]) -> Iterator[None]:
    """No cache; attention with a causal flag, a window and its own few key heads; and experts and scans as ops of ours.

    While being exported, transformers would otherwise build a dense mask and repeat the keys, to be safe for any input.
    """
    models = [part for part in module.modules() if isinstance(part, transformers.PreTrainedModel)]
    with contextlib.ExitStack() as patches:

        def patch(owner: Any, name: str, value: Any) -> None:
            patches.enter_context(mock.patch.object(owner, name, value, create=True))

        def configure(config: Any, name: str, value: Any) -> None:
            patches.callback(setattr, config, name, getattr(config, name))
            setattr(config, name, value)

        patch(masking_utils, "is_torchdynamo_exporting", lambda: False)
        patch(masking_utils, "find_packed_sequence_indices", _packing_finder(module, arguments, patches))
        patch(masking_utils, "sliding_window_causal_mask_function", _SlidingWindow)
        patch(sdpa_attention, "use_gqa_in_sdpa", lambda *_: True)
        patches.enter_context(mock.patch.dict(masking_utils.AttentionMaskInterface._global_mapping, sdpa=_sdpa_mask))
        patches.enter_context(mock.patch.dict(transformers.AttentionInterface._global_mapping, sdpa=_attention))
        for model in models:
            if getattr(model.config, "use_cache", False):
                configure(model.config, "use_cache", False)
            if _lacks_only_sdpa(model):
                configure(model.config, "_attn_implementation_internal", "sdpa")
            if model.training and any(value for key, value in vars(model.config).items() if key.endswith("layerdrop")):
                notes.append("the config drops whole layers at random in training. A plan runs every layer.")
        for source in {sys.modules[type(model).__module__] for model in models}:
            for name, function in scan_functions(source).items():
                patch(source, name, function)
        if models:  # Whether to drop a layer is decided by such a draw, even where the chance is zero.
            patch(
                torch,
                "rand",
                lambda *size, **rest: 1.0 if size == ([],) and _is_transformers() else _USUAL_RAND(*size, **rest),
            )
        batch = next((len(each) for each in _pytree.tree_leaves(arguments) if torch.is_tensor(each) and each.ndim), 1)
        for part in module.modules():
            if "forward" not in vars(part) and (forward := routed_forward(part, batch)):
                patch(part, "forward", forward)
            for owner, forward in scan_forwards(part, batch):
                patch(owner, "forward", forward)
        yield


def _is_transformers() -> bool:
    """Whether the caller's caller is."""
    return bool(sys._getframe(2).f_globals["__name__"].startswith("transformers."))


def _packing_finder(module: Any, arguments: Any, patches: contextlib.ExitStack) -> Any:
    """Positions that a model makes for itself never start again. Those that it is given may mark packed sequences."""
    usual, given = masking_utils.find_packed_sequence_indices, list[bool]()

    def look(_: Any, args: Any, kwargs: Any) -> None:
        given.append(not given and kwargs.get("position_ids") is not None)

    outermost = [part for part in module.modules() if isinstance(part, transformers.PreTrainedModel)]
    for model in outermost:
        patches.callback(model.register_forward_pre_hook(look, with_kwargs=True).remove)
    is_positional = module in outermost and len(_pytree.tree_leaves(arguments[0])) > 2
    return lambda positions: usual(positions) if any(given) or is_positional else None


def _lacks_only_sdpa(model: Any) -> bool:
    """Its attention has a soft cap or sinks, which other fused kernels take as arguments."""
    config = model.config
    has_more = getattr(config, "attn_logit_softcapping", None) or not model._supports_sdpa
    is_described = model._supports_flash_attn and model._supports_attention_backend
    is_unfused = config._attn_implementation == "eager" and not getattr(config, "output_attentions", False)
    return bool(is_unfused and has_more and is_described)


def _attention(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **asked: Any) -> Any:
    soft_cap, sinks = asked.get("softcap"), asked.get("s_aux")
    if soft_cap is None and sinks is None:
        return sdpa_attention.sdpa_attention_forward(module, query, key, value, attention_mask, **asked)
    is_causal = getattr(module, "is_causal", True) if asked.get("is_causal") is None else asked["is_causal"]
    output = torch.ops.shardsat.attention(
        query, key, value, attention_mask, asked.get("dropout", 0.0), is_causal and attention_mask is None,
        asked.get("scaling"), True, soft_cap, sinks,
    )  # fmt: skip
    return output.transpose(1, 2), None


class _SlidingWindow:
    """The usual mask function, which can be told from others."""

    usual = staticmethod(masking_utils.sliding_window_causal_mask_function)

    def __init__(self, sliding_window: int) -> None:
        self.window = sliding_window

    def __call__(self, *indices: Any) -> Any:
        return self.usual(self.window)(*indices)


def _sdpa_mask(**asked: Any) -> Any:
    """A mask that is a sliding window and nothing more becomes one op, which attention then takes as its own."""
    function, length = asked.get("mask_function"), asked["q_length"]
    is_plain = asked.get("attention_mask") is None and asked["kv_length"] == length and not asked.get("q_offset")
    if isinstance(function, _SlidingWindow) and is_plain and function.window <= length:
        return torch.ops.shardsat.window_mask(torch.arange(length, device=asked["device"]), function.window)
    return masking_utils.sdpa_mask(**asked)
