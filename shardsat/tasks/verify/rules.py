"""Testing a user's rule against the user's kernel."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.errors import InputError
from shardsat.encodings.strategies import legal_layouts
from shardsat.runtime.kernels.foreign import USER_KERNELS, register_kernel
from shardsat.sharding.layout import REDUCTIONS
from shardsat.sharding.mesh import Mesh
from shardsat.tasks.strategies import OpStrategy, lone_node
from shardsat.tasks.verify.miniature import check_strategy
from shardsat.tasks.verify.samples import Mismatch
from shardsat.tasks.verify.verdict import Verdict

_NAME = "the kernel under test"


def check_rule(
    rule: str,
    kernel: Callable[..., Any],
    shapes: Sequence[Sequence[int]],
    mesh: Mesh | str | Mapping[str, int] | Sequence[int] = "2x2",
    *,
    dtypes: Sequence[str] | None = None,
) -> Verdict:
    """Run `kernel`, a NumPy function of operands of these shapes, under every strategy that `rule` allows."""
    mesh, rng = Mesh(mesh), np.random.default_rng(0)
    node = lone_node("custom", shapes, dtypes or [None] * len(shapes), {"function": _NAME, "rule": rule})
    node = node._replace(outputs=tuple(f"result {index}" for index in range(len(node.signature.results))))
    arriving = tuple(REDUCTIONS if operand.is_float else () for operand in node.signature.operands)
    strategies = legal_layouts(node.signature.rule, mesh, True, arriving, Deadline())
    untried = [
        name
        for name, size in node.signature.rule.factors
        if name not in node.signature.rule.whole and np.gcd(size, mesh.devices) == 1
    ]
    register_kernel(_NAME, kernel)
    try:
        for strategy in strategies:
            label = str(OpStrategy(strategy[: len(shapes)], strategy[len(shapes) :]))
            with np.errstate(all="ignore"):
                if not check_strategy(node, strategy, mesh, rng, label, shrink=False):
                    raise InputError(f"the shapes {list(shapes)} are too large to try on {mesh}. Give smaller ones.")
    except Mismatch as failure:
        return Verdict([], [], str(failure))
    finally:
        del USER_KERNELS[_NAME]
    checked = f"all {len(strategies)} strategies of the rule on {mesh} give the kernel's unsharded results"
    return Verdict([checked], [f"splits of {name!r}: its size does not divide on this mesh" for name in untried], None)
