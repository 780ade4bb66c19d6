"""How a value shows itself in a notebook, without knowing the room that draws its page."""

from collections.abc import Callable
from typing import Any, ClassVar


class ShownInNotebook:
    draw: ClassVar[Callable[[Any], str]]
    """From the value to its HTML. The package's root supplies it."""

    def _repr_html_(self) -> str:
        return ShownInNotebook.draw(self)
