"""Cases with Paddle's answers, and what tests ask of one."""

import gzip
import json
import math
from pathlib import Path

from shardsat import from_dims_mapping
from shardsat.greedy.paddle.rules import Answer
from shardsat.tasks.infer.cases import read_case
from shardsat.tasks.infer.judgement import Judge

DATA = Path(__file__).parents[1] / "data" / "paddle"
SEEDS = [json.loads(line) for line in (DATA / "seed_cases.jsonl").read_text().splitlines()]
CASES = [json.loads(line) for line in gzip.decompress((DATA / "cases.jsonl.gz").read_bytes()).splitlines()]


def mappings(answer):
    return {side: answer.get(side) for side in ("inputs", "outputs")}


def is_even(case):
    """Whether every split, before and after, divides its dim, on a mesh with no dim of size 1."""
    tensors = zip(case["inputs"] + case["outputs"], case["expect"]["inputs"] + case["expect"]["outputs"], strict=False)
    return 1 not in case["mesh"] and not any(
        size % math.prod(case["mesh"][dim] for dim in dims)
        for before, after in tensors
        for tensor in (before, after)
        for size, dims in zip(before["shape"], tensor["dims_mapping"], strict=False)
    )


def accepted(case, answer):
    """The verdict of our constraints on anyone's answer."""
    question = read_case(case)
    sides = (
        tuple(from_dims_mapping(mesh=question.mesh, **each) for each in side) for side in mappings(answer).values()
    )
    return Judge(question).run(Answer(*sides)) is not None
