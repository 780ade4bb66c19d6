"""Random masks that depend on an element's position alone, so that they are the same under every layout."""

from shardsat.runtime.blocks import Region
from shardsat.runtime.kernels.call import Call
from shardsat.runtime.kernels.library import Array

_BITS = 23


def random_mask(call: Call, part: Region, keep: float, seed: int) -> Array:
    return _random_bits(call, part, seed) < round(keep * 2**_BITS)


def random_uniform(call: Call, part: Region, seed: int) -> Array:
    return (call.library.cast(_random_bits(call, part, seed), "f32") + 0.5) / 2**_BITS


def _random_bits(call: Call, part: Region, seed: int) -> Array:
    """A hash in wrapping 32-bit integers, which are the widest that all three libraries have by default."""
    library = call.library
    # The leading dim keeps NumPy from treating the state as a scalar, whose overflow it warns of.
    state = _scrambled(library.cast(library.arange(1) + seed % 2**31, "i32"))
    for coordinate in (library.arange(1) + call.draw, *call.positions(part)):
        state = _scrambled(_scrambled(state) + library.cast(coordinate, "i32") + 1)
    return (state & (2**_BITS - 1)).reshape(tuple(span.size for span in part))


def _scrambled(state: Array) -> Array:
    for multiplier in (0x21F0AAAD, 0x735A2D97):
        state = (state ^ ((state >> 15) & 0x1FFFF)) * multiplier
    return state ^ ((state >> 15) & 0x1FFFF)
