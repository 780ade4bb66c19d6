"""How many layers each chunk of a pipeline gets."""

import itertools
from collections.abc import Sequence

from shardsat.base.errors import InputError
from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.step.layers import Blocks, pipeline_blocks
from shardsat.step.program import Program


def stages_of(blocks: Blocks, pipeline: PipelineSchedule, by_rank: Sequence[int]) -> tuple[int, ...]:
    """A rank's chunks are as even as possible.

    The longer ones come last, since those have fewer microbatches in flight. The chunk with the loss is never one.
    """
    stages, turns = [], pipeline.interleave
    for chunk, rank in enumerate(pipeline.owners.tolist()):
        spares_the_last = rank == pipeline.last_rank and (blocks.closes or by_rank[rank] >= turns)
        from_the_end = (turns - 1 - chunk // pipeline.ranks - spares_the_last) % turns
        stages.append(by_rank[rank] // turns + (from_the_end < by_rank[rank] % turns))
    return tuple(stages)


def layers_by_rank(pipeline: PipelineSchedule, stages: Sequence[int]) -> list[int]:
    return [sum(stages[chunk] for chunk in pipeline.chunks_of(rank)) for rank in range(pipeline.ranks)]


def even_stages(blocks: Blocks, pipeline: PipelineSchedule) -> tuple[int, ...]:
    """Layers that are left over go to the ranks with neither end of the model, and then to the one with its start.

    No chunk may be empty, but the embedding and the loss can each be one.
    """
    check_depth(blocks, pipeline.ranks, pipeline.interleave)
    ranks, last = range(pipeline.ranks), pipeline.last_rank
    by_rank = [pipeline.interleave - (rank == 0 and blocks.opens) - (rank == last and blocks.closes) for rank in ranks]
    for _ in range(blocks.layers - sum(by_rank)):
        by_rank[min(ranks, key=lambda rank: (by_rank[rank], rank == last, -rank))] += 1
    return stages_of(blocks, pipeline, by_rank)


def check_depth(blocks: Blocks, ranks: int, interleave: int) -> None:
    if ranks * interleave > len(blocks.starts):
        chunks = f"{ranks} stages" if interleave == 1 else f"{ranks} ranks with {interleave} chunks each"
        raise InputError(
            f"the pipeline has {chunks}, and the model can be cut into at most {len(blocks.starts)}. Use fewer."
        )


def chunk_starts(blocks: Blocks, pipeline: PipelineSchedule, stages: Sequence[int]) -> list[int]:
    """The forward step at which each chunk starts."""
    firsts = itertools.accumulate(chunk_blocks(blocks, pipeline, stages)[:-1], initial=0)
    return [blocks.starts[first] for first in firsts]


def chunk_blocks(blocks: Blocks, pipeline: PipelineSchedule, stages: Sequence[int] | None = None) -> tuple[int, ...]:
    """Each chunk's number of blocks, by default for even stages. Raises InputError unless they suit the model."""
    check_depth(blocks, pipeline.ranks, pipeline.interleave)
    stages = stages or even_stages(blocks, pipeline)
    text = "/".join(map(str, stages))
    if len(stages) != pipeline.chunks:
        raise InputError(f"stages {text} has {len(stages)} chunks, and the pipeline {pipeline.chunks}. List each.")
    if sum(stages) != blocks.layers:
        even = "/".join(map(str, even_stages(blocks, pipeline)))
        raise InputError(f"stages {text} has {sum(stages)} layers, and the model {blocks.layers}. Try {even}.")
    sizes = [
        count + (at == 0 and blocks.opens) + (at == len(stages) - 1 and blocks.closes)
        for at, count in enumerate(stages)
    ]
    if 0 in sizes:
        raise InputError(f"stages {text} leaves chunk {sizes.index(0)} with nothing to run. Give it a layer.")
    return tuple(sizes)


def of_first_layers(program: Program, pipeline: PipelineSchedule, stages: Sequence[int] | None, count: int) -> set[str]:
    """The tensors of so many layers at the start of each chunk. With no stages given, the chunks are even."""
    blocks = pipeline_blocks(program)
    chunk_blocks(blocks, pipeline, stages := stages or even_stages(blocks, pipeline))
    borders = [*blocks.starts, len(program.steps)]
    firsts = itertools.accumulate(stages, initial=int(blocks.opens))
    spans = (slice(borders[at], borders[at + min(count, layers)]) for at, layers in zip(firsts, stages, strict=False))
    return {name for span in spans for step in program.steps[span] for name in step.node.outputs}
