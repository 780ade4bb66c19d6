"""The models that Megatron-LM's flags can describe."""

from collections.abc import Iterator

from shardsat.step.transformer.parts import Mixture, Transformer

# Each activation, and whether it gates.
_ACTIVATIONS = {("silu", True), ("quick_gelu", True), ("gelu", False), ("squared_relu", False)}


def parts_without_flags(model: Transformer) -> Iterator[str]:
    """Each completes "the model has"."""
    attentions, first, mlp = [each.attention for each in model.layers], model.attention, model.mlps[0]
    if (mlp.activation, mlp.gated) not in _ACTIVATIONS:
        yield f"{'a gate by' if mlp.gated else 'an ungated'} {mlp.activation} activation"
    if len({each._replace(width=0) for each in model.mlps}) > 1 or len(model.dense) > 1 or len(model.mixtures) > 1:
        yield "feed-forward blocks of several kinds"
    if len({each._replace(window=None, rotated=0) for each in attentions}) > 1:
        yield "attention of several sizes"
    if len({each.window for each in attentions} - {None}) > 1 or len({each.rotated for each in attentions} - {0}) > 1:
        yield "windows or rotations of several sizes"
    if model.positions and any(each.rotated for each in attentions):
        yield "both a table of positions and rotations"
    if first.has_output_bias != mlp.has_biases or mlp.has_biases > first.has_qkv_biases:
        yield "biases on only some linear layers"
    # Latent attention takes its scale from the settings of its rotation.
    if first.scale != 1 and not first.latent:
        yield "a scale of its own on attention's scores"
    if not first.latent and any(each != model.norm._replace(width=first.head_width) for each in first.norms):
        yield "norms on queries and keys that are not for each head"
    # The flag that norms the keys' latent would put a norm of its own before such queries.
    if first.latent and first.norms and not first.latent.query_rank:
        yield "a norm on its keys' latent, and queries with no latent"
    for mixture in model.mixtures[:1]:
        yield from _of_experts(mixture)


def _of_experts(mixture: Mixture) -> Iterator[str]:
    router = mixture.router
    if router.has_bias != mixture.expert.has_biases or (mixture.shared and mixture.shared.has_biases):
        yield "biases on only some of its router and its experts, or on a shared expert"
    if router.routes == 1 and router.normalises:
        yield "one expert for each token, which counts in full whatever its score"
    if router.score == "sigmoid" and router.routes > 1 and not router.normalises:
        yield "sigmoid scores that are not normalised"
    if router.score == "softmax" and router.has_balancing_bias:
        yield "a balancing bias on softmax scores"
