"""The sizes that a user may set on a built-in or Hugging Face model."""

import warnings
from dataclasses import dataclass

from shardsat.base.errors import InputError, Notice, whole_number
from shardsat.sharding.tensor import FLOATS, parse_dtype

DEFAULT_BATCH = 32
DEFAULT_SEQ = 2048
MAX_LAYERS = 10_000


@dataclass(frozen=True)
class Sizes:
    batch: int
    seq: int | None
    layers: int | None
    dtype: str
    train: bool
    """Whether to end in the loss and keep dropout, rather than end in the logits."""

    @classmethod
    def checked(cls, batch: int | None, seq: int | None, layers: int | None, dtype: str | None, train: bool) -> "Sizes":
        dtype = parse_dtype(dtype or "bf16")
        if dtype not in FLOATS:
            raise InputError(f"a model's dtype cannot be {dtype}. Choose from: {', '.join(sorted(FLOATS))}.")
        if train and dtype == "f8":
            raise InputError(
                "no trainer keeps weights and gradients in 8 bits. For 8-bit products, use --precision fp8."
            )
        return cls(
            DEFAULT_BATCH if batch is None else whole_number(batch, "batch"),
            None if seq is None else whole_number(seq, "seq"),
            None if layers is None else whole_number(layers, "layers", most=MAX_LAYERS),
            dtype,
            train,
        )

    def sequence(self, positions: int) -> int:
        """The sequence length, for a model that was made for this many positions."""
        if self.seq is None:
            return min(DEFAULT_SEQ, positions)
        if self.seq > positions:
            warnings.warn(
                f"the model has {positions} positions and the sequence is {self.seq} long, so this plans for the "
                f"model extended to {self.seq}. A learned position table grows to match.",
                Notice,
                stacklevel=2,
            )
        return self.seq
