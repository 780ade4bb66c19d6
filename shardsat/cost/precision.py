"""How fast products run in each format. docs/costs.md gives the measurements."""

from typing import Literal, NamedTuple, get_args

from shardsat.base.errors import InputError
from shardsat.cost.hardware import Hardware, Narrow
from shardsat.rules.ops.definition import Arithmetic

Precision = Literal["bf16", "tf32", "fp8", "fp8-block", "mxfp8", "nvfp4"]
NARROW: tuple[Narrow, ...] = get_args(Narrow)

# Measured 4-bit products are at most this many times as fast as 16-bit ones, whatever their peak.
_MOST_GAIN = 3.48


class Format(NamedTuple):
    peak: float
    """In FLOPs a second."""
    efficiency: float = 1.0
    """As a share of that of 16-bit products."""
    casting: float = 0.0
    """The bytes that quantising the operands moves, as a share of those that the product itself moves."""


def formats_of(hardware: Hardware) -> list[Format]:
    """By arithmetic. Hardware that has mxfp8 runs fp8-block as that."""
    flops, fp8, fp4 = hardware.flops, hardware.fp8_flops or hardware.flops, hardware.fp4_flops or hardware.flops
    scaled = Format(fp8, 0.915, 0.2)
    formats = {
        Arithmetic.USUAL: Format(flops),
        Arithmetic.F32: Format(hardware.f32_flops or flops),
        Arithmetic.TF32: Format(hardware.tf32_flops or hardware.f32_flops or flops),
        Arithmetic.FP8: Format(fp8, 0.96, 0.25),
        Arithmetic.FP8_BLOCK: scaled if "mxfp8" in hardware.precisions else scaled._replace(efficiency=0.78),
        Arithmetic.MXFP8: scaled,
        Arithmetic.NVFP4: Format(fp4, min(0.76, _MOST_GAIN * flops / fp4), 0.3),
    }
    return [formats[each] for each in Arithmetic]


def check_precision(precision: Precision | None, hardware: Hardware) -> None:
    if precision in NARROW and precision not in hardware.precisions:
        remedy = f"Choose from: {', '.join(hardware.precisions)}." if hardware.precisions else "Leave --precision out."
        raise InputError(f"{hardware.name} cannot run products in {precision}. {remedy}")
