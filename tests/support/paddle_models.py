"""A small GPT in Paddle."""

import numpy
import paddle
from paddle import nn

VOCABULARY, SEQ, HIDDEN, HEADS = 32, 8, 16, 4


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(HIDDEN), nn.LayerNorm(HIDDEN)
        self.qkv, self.out = nn.Linear(HIDDEN, 3 * HIDDEN), nn.Linear(HIDDEN, HIDDEN)
        self.up, self.down = nn.Linear(HIDDEN, 4 * HIDDEN), nn.Linear(4 * HIDDEN, HIDDEN)

    def forward(self, x):
        by_head = self.qkv(self.before_attention(x)).reshape([x.shape[0], x.shape[1], HEADS, 3 * HIDDEN // HEADS])
        attended = nn.functional.scaled_dot_product_attention(*by_head.split(3, axis=-1), is_causal=True)
        x = x + self.out(attended.flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.before_mlp(x))))


class Gpt(nn.Layer):
    def __init__(self, layers=2):
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, HIDDEN), nn.Embedding(SEQ, HIDDEN)
        self.layers = nn.LayerList([Block() for _ in range(layers)])
        self.norm, self.head = nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, VOCABULARY, bias_attr=False)

    def forward(self, ids, labels):
        x = self.words(ids) + self.places(paddle.arange(ids.shape[1]))
        for layer in self.layers:
            x = layer(x)
        return nn.functional.cross_entropy(self.head(self.norm(x)), labels)


def tokens(batch):
    return list(numpy.random.default_rng(0).integers(VOCABULARY, size=(2, batch, SEQ)))
