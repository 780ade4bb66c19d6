"""What an optimizer keeps for a weight."""

from shardsat.cost.software import Software
from shardsat.sharding.tensor import TensorType

# bitsandbytes leaves the moments of a smaller tensor in 32 bits. Otherwise 256 elements share two 32-bit scales.
_LEAST_QUANTISED, _ELEMENTS_FOR_A_BYTE_OF_SCALES = 4096, 32


def state_bytes(optimizer: str, weight: TensorType, software: Software) -> int:
    """For each element. With a master copy of a narrow weight, that and the moments have 32 bits."""
    is_narrow = weight.item_bytes < 4
    if optimizer in ("sgd", "none"):
        has_master = is_narrow and software.master_weights and software.sgd_master_weights
        return 4 * (has_master + software.sgd_momentum) * (optimizer == "sgd")
    moment = 4 if is_narrow and software.master_weights else weight.item_bytes
    moments = {
        "adam": 2 * moment,
        "adam8bit": 8 if weight.elements < _LEAST_QUANTISED else 2,
        "adafactor": 4 * (weight.rank < 2),
        "muon": moment,
    }
    return moments[optimizer] + moment * (is_narrow and (software.master_weights or software.always_copies_weights))


def elements_for_a_further_byte(optimizer: str, weight: TensorType) -> int | None:
    """Where it keeps statistics that many elements share. Adafactor has 32 bits for each row and each column."""
    if optimizer == "adafactor" and weight.rank > 1:
        rows, columns = weight.shape[-2:]
        return max(1, rows * columns // (4 * (rows + columns)))
    return _ELEMENTS_FOR_A_BYTE_OF_SCALES if optimizer == "adam8bit" else None
