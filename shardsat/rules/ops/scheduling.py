"""Ops that compute nothing. A step gets them from its pipeline, and from leaving recomputation to the solver."""

from shardsat.rules.notation import bind
from shardsat.rules.ops.definition import Outcome, Trait, backward_op, op
from shardsat.sharding.layout import REDUCTIONS
from shardsat.sharding.tensor import TensorType


def _passing(x: TensorType) -> Outcome:
    return Outcome(bind("... -> ...", [x.shape], linear=[[0]], passes=REDUCTIONS), x.dtype)


@op("send", Trait.SENDS)
def send(x: TensorType) -> Outcome:
    """Each device hands its block to the device that has its place in the neighbouring stage."""
    return _passing(x)._replace(traffic=(0, 0), peers=1)


send.differentiated_by(lambda at: at.emit("send", at.grad))


@backward_op("either", Trait.CHOOSES)
def either(saved: TensorType, remade: TensorType) -> Outcome:
    """A forward tensor as the backward pass reads it: the copy that was saved, or the one that was made again."""
    rule = bind("..., ... -> ...", [saved.shape, remade.shape], linear=[[0, 1]], passes=REDUCTIONS)
    return Outcome(rule, saved.dtype, is_view=True)
