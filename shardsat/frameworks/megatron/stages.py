"""The layers in each chunk of a pipeline, by any of Megatron-LM's ways to say so."""

import re

from shardsat.base.errors import InputError
from shardsat.frameworks.given import Given

_MOST_LAYOUT_LETTERS = 20_000
_MOST_REPEATS = 1000


def rejected(rule: str, remedy: str = "Correct the flags.") -> InputError:
    return InputError(f"Megatron-LM would reject this job: {rule}. {remedy}")


def stages_of(given: Given, ranks: int, layers: int) -> tuple[int, ...]:
    first, last = (given.number(f"decoder-{end}-pipeline-num-layers") for end in ("first", "last"))
    opens, closes = (given.is_on(f"account-for-{end}-in-pipeline-split") for end in ("embedding", "loss"))
    per_chunk = given.number("num-layers-per-virtual-pipeline-stage")
    chunks, layout = given.number("num-virtual-stages-per-pipeline-rank"), given.text("pipeline-model-parallel-layout")
    if layout:
        stages = _in_layout(layout)
        if first or last or opens or closes or per_chunk:
            raise rejected("--pipeline-model-parallel-layout excludes the other flags for stages", "Keep one.")
        if len(stages) % ranks or sum(stages) != layers:
            raise rejected(
                f"the layout has {sum(stages)} layers in {len(stages)} chunks, "
                f"and needs {layers} in a multiple of {ranks}"
            )
        return stages
    if (first or last) and (opens or closes or per_chunk):
        raise rejected("a first or last stage of its own size excludes the other flags for stages", "Keep one.")
    inner, left = ranks - bool(first) - bool(last), layers + opens + closes - (first or 0) - (last or 0)
    if left < inner or (left % inner if inner else left):
        raise rejected(
            f"{left} layers do not divide among {inner} pipeline ranks",
            "Give an uneven split, with --pipeline-model-parallel-layout or --decoder-last-pipeline-num-layers.",
        )
    even = left // max(1, inner)
    if per_chunk and (chunks or even % per_chunk):
        raise rejected(f"a rank's {even} layers must divide into chunks of {per_chunk}, with no count of chunks given")
    chunks, by_rank = (
        even // per_chunk if per_chunk else chunks or 1,
        [first or even, *[even] * (ranks - 2), last or even],
    )
    if uneven := [count for count in by_rank if count % chunks]:
        raise rejected(f"a rank's {uneven[0]} layers do not divide into {chunks} chunks")
    stages = tuple(count // chunks for count in by_rank) * chunks
    return (stages[0] - opens, *stages[1:-1], stages[-1] - closes)


def _in_layout(layout: str) -> tuple[int, ...]:
    """`Et*3|(t*4|)*6,t*5L`: a bar ends a chunk, and each t is a layer."""

    def repeated(match: re.Match[str]) -> str:
        return match[1] * min(int(match[2][:9]), _MOST_LAYOUT_LETTERS // len(match[1]) + 1)

    letters = layout.replace(",", "")
    for pattern in (r"([EtmL|])\*(\d+)", r"\(([EtmL|]+)\)\*(\d+)"):
        letters = re.sub(pattern, repeated, letters, count=_MOST_REPEATS)
    if not re.fullmatch(r"[EtmL|]+", letters) or len(letters) >= _MOST_LAYOUT_LETTERS:
        raise InputError(f"cannot read the layout {layout[:80]!r}. Write it like 'Et*3|(t*4|)*6,t*5L'.")
    return tuple(chunk.count("t") for chunk in letters.split("|"))
