"""How many layers each chunk of a pipeline gets."""

import itertools
from collections.abc import Sequence

from shardsat.base.errors import InputError
from shardsat.step.layers import Blocks, pipeline_blocks
from shardsat.step.program import Pipeline, Program


def fewest_layers(blocks: Blocks, ranks: int, interleave: int) -> list[int]:
    """For each rank. No chunk may be empty, but the embedding and the loss can each be one."""
    return [interleave - (rank == 0 and blocks.opens) - (rank == ranks - 1 and blocks.closes) for rank in range(ranks)]


def stages_of(by_rank: Sequence[int], interleave: int) -> tuple[int, ...]:
    """A rank's chunks are as even as possible.

    The longer ones come last, since those have fewer microbatches in flight. The chunk with the loss is never one.
    """
    stages = []
    for turn in range(interleave):
        for rank, layers in enumerate(by_rank):
            from_the_end = (interleave - 1 - turn - (rank == len(by_rank) - 1)) % interleave
            stages.append(layers // interleave + (from_the_end < layers % interleave))
    return tuple(stages)


def layers_by_rank(pipeline: Pipeline) -> list[int]:
    return [sum(pipeline.stages[rank :: pipeline.ranks]) for rank in range(pipeline.ranks)]


def even_stages(blocks: Blocks, ranks: int, interleave: int) -> tuple[int, ...]:
    """Layers that are left over go to the ranks between the first and the last, and then to the first."""
    check_depth(blocks, ranks, interleave)
    by_rank = fewest_layers(blocks, ranks, interleave)
    for _ in range(blocks.layers - sum(by_rank)):
        by_rank[min(range(ranks), key=lambda rank: (by_rank[rank], rank == ranks - 1, -rank))] += 1
    return stages_of(by_rank, interleave)


def check_depth(blocks: Blocks, ranks: int, interleave: int) -> None:
    if ranks * interleave > len(blocks.starts):
        chunks = f"{ranks} stages" if interleave == 1 else f"{ranks} ranks with {interleave} chunks each"
        raise InputError(
            f"the pipeline has {chunks}, and the model can be cut into at most {len(blocks.starts)}. Use fewer."
        )


def chunk_starts(blocks: Blocks, pipeline: Pipeline) -> list[int]:
    """The forward step at which each chunk starts."""
    return [blocks.starts[first] for first in itertools.accumulate(chunk_blocks(blocks, *pipeline)[:-1], initial=0)]


def chunk_blocks(blocks: Blocks, ranks: int, interleave: int, stages: Sequence[int]) -> tuple[int, ...]:
    """Each chunk's number of blocks. Raises InputError unless the stages suit the model."""
    check_depth(blocks, ranks, interleave)
    text = "/".join(map(str, stages))
    if len(stages) != ranks * interleave:
        raise InputError(f"stages {text} has {len(stages)} chunks, and the pipeline {ranks * interleave}. List each.")
    if sum(stages) != blocks.layers:
        even = "/".join(map(str, even_stages(blocks, ranks, interleave)))
        raise InputError(f"stages {text} has {sum(stages)} layers, and the model {blocks.layers}. Try {even}.")
    sizes = [
        count + (at == 0 and blocks.opens) + (at == len(stages) - 1 and blocks.closes)
        for at, count in enumerate(stages)
    ]
    if 0 in sizes:
        raise InputError(f"stages {text} leaves chunk {sizes.index(0)} with nothing to run. Give it a layer.")
    return tuple(sizes)


def of_first_layers(program: Program, pipeline: Pipeline, count: int) -> set[str]:
    """The tensors of so many layers at the start of each chunk. With no stages given, the chunks are even."""
    blocks, (ranks, interleave, stages) = pipeline_blocks(program), pipeline
    chunk_blocks(blocks, ranks, interleave, stages := stages or even_stages(blocks, ranks, interleave))
    borders = [*blocks.starts, len(program.steps)]
    firsts = itertools.accumulate(stages, initial=int(blocks.opens))
    spans = (slice(borders[at], borders[at + min(count, layers)]) for at, layers in zip(firsts, stages, strict=False))
    return {name for span in spans for step in program.steps[span] for name in step.node.outputs}
