"""Flags whose text is read by the package's own readers, and the flags that follow from a plan's options."""

from collections.abc import Callable
from inspect import Parameter
from typing import Annotated, Any

from typer import BadParameter, Option

from shardsat.base.errors import InputError
from shardsat.base.units import parse_count, parse_seconds, parse_share
from shardsat.space.options import Declaration


def _naming_the_flag(read: Callable[[str], Any]) -> Callable[[str], Any]:
    def parser(text: str) -> Any:
        try:
            return read(text)
        except InputError as error:
            raise BadParameter(str(error)) from None

    return parser


count, seconds, share = map(_naming_the_flag, (parse_count, parse_seconds, parse_share))


def count_or_min(text: str) -> int | str:
    return "min" if text.strip().lower() == "min" else int(count(text))


def flag_of(name: str, option: Declaration) -> Parameter:
    """A switch if it is true or false, and a flag that may be repeated if it is a tuple."""
    kind: Any = str | None
    default = option.default
    flag_name = f"--{name.replace('_', '-')}"
    if default is False:
        kind = bool
    elif option.check is bool:
        kind, flag_name = bool | None, f"{flag_name}/--no-{flag_name[2:]}"
    elif isinstance(default, tuple):
        kind, default = list[str] | None, None
    parser = option.read and _naming_the_flag(option.read)
    flag = Option(flag_name, help=option.help, metavar=option.metavar, parser=parser)
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, flag])
