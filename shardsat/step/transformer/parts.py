"""The parts of a decoder that normalises before each sublayer."""

from typing import Literal, NamedTuple

Activation = Literal["silu", "gelu", "quick_gelu", "relu", "squared_relu"]


class Norm(NamedTuple):
    width: int
    is_rms: bool
    epsilon: float
    adds_one: bool
    """To its weight."""

    @property
    def parameters(self) -> int:
        return self.width * (1 if self.is_rms else 2)


class Latent(NamedTuple):
    """Keys and values are made from a narrow vector, and so may the queries be."""

    query_rank: int
    """0 if the queries are made directly."""
    key_rank: int
    value_width: int


class Attention(NamedTuple):
    heads: int
    key_heads: int
    head_width: int
    """Of queries and keys."""
    rotated: int
    """How much of that width is turned by position."""
    scale: float = 1
    """Of the scores, as a multiple of the usual one."""
    has_qkv_biases: bool = False
    has_output_bias: bool = False
    norms: tuple[Norm, ...] = ()
    """On the queries and the keys, or on the latent vectors."""
    latent: Latent | None = None
    window: int | None = None
    soft_cap: float | None = None
    has_sinks: bool = False
    dropout: float = 0

    def parameters(self, hidden: int) -> int:
        queries, values = self.heads * self.head_width, self.latent.value_width if self.latent else self.head_width
        if self.latent:
            query_rank, key_rank, _ = self.latent
            inputs = (hidden + queries) * query_rank or hidden * queries
            inputs += hidden * (key_rank + self.rotated)
            inputs += key_rank * self.heads * (self.head_width - self.rotated + values)
        else:
            inputs = (queries + 2 * self.key_heads * self.head_width) * (hidden + self.has_qkv_biases)
        further = sum(each.parameters for each in self.norms) + self.heads * self.has_sinks
        return inputs + (self.heads * values + self.has_output_bias) * hidden + further


class Mlp(NamedTuple):
    width: int
    activation: Activation
    gated: bool
    has_biases: bool = False
    clamp: float | None = None
    offset: float = 0
    """It is added to the half that the gate multiplies."""

    def parameters(self, hidden: int) -> int:
        return self.width * (1 + self.gated) * (hidden + self.has_biases) + (self.width + self.has_biases) * hidden


class Router(NamedTuple):
    experts: int
    routes: int
    score: Literal["softmax", "sigmoid"]
    normalises: bool
    """Whether the chosen experts' shares add up to 1, before the `factor`."""
    factor: float
    groups: int
    chosen_groups: int
    has_bias: bool
    has_balancing_bias: bool
    """It only sways the choice, and no gradient trains it."""


class Mixture(NamedTuple):
    router: Router
    expert: Mlp
    shared: Mlp | None
    has_shared_gate: bool

    def parameters(self, hidden: int) -> int:
        routed = self.router.experts * (self.expert.parameters(hidden) + hidden + self.router.has_bias)
        return routed + (self.shared.parameters(hidden) if self.shared else 0) + hidden * self.has_shared_gate


class Layer(NamedTuple):
    attention: Attention
    feed_forward: Mlp | Mixture


class Transformer(NamedTuple):
    layers: tuple[Layer, ...]
    norm: Norm
    vocabulary: int
    positions: int
    """The rows of its table of positions, and 0 if it has none."""
    tied: bool
    dropout: float

    @property
    def hidden(self) -> int:
        return self.norm.width

    @property
    def attention(self) -> Attention:
        """The first layer's."""
        return self.layers[0].attention

    @property
    def dense(self) -> list[Mlp]:
        """The different ones, among the layers without experts."""
        return [*dict.fromkeys(each for _, each in self.layers if isinstance(each, Mlp))]

    @property
    def mixtures(self) -> list[Mixture]:
        """The different ones."""
        return [*dict.fromkeys(each for _, each in self.layers if isinstance(each, Mixture))]

    @property
    def mlps(self) -> list[Mlp]:
        """The dense ones, then the experts, and then the shared experts."""
        shared = [each.shared for each in self.mixtures if each.shared]
        return [*self.dense, *(each.expert for each in self.mixtures), *shared]

    @property
    def parameters(self) -> int:
        sublayers = sum(each.parameters(self.hidden) for layer in self.layers for each in layer)
        norms = (2 * len(self.layers) + 1) * self.norm.parameters
        return sublayers + norms + self.hidden * (self.vocabulary * (2 - self.tied) + self.positions)

    def sizes(self) -> dict[str, int]:
        router = self.mixtures[0].router if self.mixtures else None
        return {
            "layers": len(self.layers),
            "hidden": self.hidden,
            "heads": self.attention.heads,
            "key_heads": self.attention.key_heads,
            "head_width": self.attention.head_width,
            "feed_forward": self.mlps[0].width,
            "vocabulary": self.vocabulary,
            "experts": router.experts if router else 0,
            "routes": router.routes if router else 0,
            "parameters": self.parameters,
        }
