"""How a set of splits was bounded on earlier meshes. The same proof mostly serves the next one."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from shardsat.relaxation.certificates import Certificate
from shardsat.relaxation.mesh import Relaxation
from shardsat.relaxation.splits import Splits

# A mesh seldom gains more than this factor on the one that a certificate was made for.
_MOST_GAIN = 1.01
_KEPT = 3


@dataclass
class Precedent:
    certificates: list[Certificate] = field(default_factory=list)
    halves: list[Splits] = field(default_factory=list)
    """Those into which it was last divided."""

    def add(self, certificate: Certificate) -> None:
        self.certificates = [certificate, *self.certificates][:_KEPT]

    def bound(self, relaxations: Sequence[Relaxation], enough: float, is_rough: bool) -> float:
        """On the mesh of these two, the rough one and the fine one, by the certificates that are rough or not."""
        best = 0.0
        for each in self.certificates:
            if best < enough <= each.bound * _MOST_GAIN and each.is_rough == is_rough:
                best = max(best, each.bound_by(lambda query: relaxations[not query.is_rough].answer(query)))
        return best
