"""Kernels of the selective scan. States are [batch, time, channel, state]."""

from shardsat.runtime.kernels.call import Call, in_wide_floats, kernel_of
from shardsat.runtime.kernels.library import Array


def _later(call: Call, x: Array, steps: int) -> Array:
    return call.xp.concat([call.xp.zeros_like(x[:, :steps]), x[:, :-steps]], axis=1)


def _recurrence(call: Call, decay: Array, terms: Array) -> Array:
    """h[t] = decay[t] h[t - 1] + terms[t]. Each round doubles how far back a state has looked."""
    reach = 1
    while reach < terms.shape[1]:
        terms, decay = terms + decay * _later(call, terms, reach), decay * _later(call, decay, reach)
        reach *= 2
    return terms


def _decay_and_states(call: Call, x: Array, step: Array, rate: Array, write: Array) -> tuple[Array, Array]:
    decay = call.xp.exp(step[..., None] * rate)
    return decay, _recurrence(call, decay, (step * x)[..., None] * write[:, :, None])


@kernel_of("selective_scan")
@in_wide_floats
def _scan(call: Call, x: Array, step: Array, rate: Array, write: Array, read: Array) -> Array:
    return call.xp.sum(_decay_and_states(call, x, step, rate, write)[1] * read[:, :, None], axis=3)


@kernel_of("selective_scan_grad")
@in_wide_floats
def _scan_grad(call: Call, grad: Array, x: Array, step: Array, rate: Array, write: Array, read: Array) -> list[Array]:
    xp, (decay, states) = call.xp, _decay_and_states(call, x, step, rate, write)
    backwards = xp.flip(decay, axis=1), xp.flip(grad[..., None] * read[:, :, None], axis=1)
    of_states = xp.flip(_recurrence(call, _later(call, backwards[0], 1), backwards[1]), axis=1)
    of_exponent, of_input = of_states * _later(call, states, 1) * decay, xp.sum(of_states * write[:, :, None], axis=3)
    return [
        of_input * step,
        of_input * x + xp.sum(of_exponent * rate, axis=3),
        xp.sum(of_exponent * step[..., None], axis=(0, 1)),
        xp.sum(of_states * (step * x)[..., None], axis=2),
        xp.sum(states * grad[..., None], axis=2),
    ]
