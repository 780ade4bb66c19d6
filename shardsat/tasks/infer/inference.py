"""Paddle's answer for one op, with the verdict of the op's constraints."""

import logging
from collections.abc import Mapping
from typing import Any

from shardsat.base.errors import InputError
from shardsat.base.files import FilePath
from shardsat.cost.hardware import Hardware
from shardsat.greedy.paddle import rules
from shardsat.greedy.paddle.forms import to_dims_mapping, to_placements
from shardsat.greedy.paddle.merges import Refusal, local_shape
from shardsat.greedy.paddle.rules import Answer
from shardsat.sharding.layout import Layout
from shardsat.tasks.infer.cases import Case, read_case
from shardsat.tasks.infer.judgement import Judge

LOG = logging.getLogger("shardsat.infer")


def infer(case: Mapping[str, Any], *, optimal: bool = False, hardware: Hardware | FilePath = "h100") -> dict[str, Any]:
    """Answer one line of a cases file. A refusal of Paddle's is an answer, with `error`; a bad case raises InputError.

    >>> x, y = {"shape": [8, 4], "dims_mapping": [-1, 0]}, {"shape": [4, 6]}
    >>> infer({"op": "matmul", "mesh": [2], "inputs": [x, y]})["outputs"]
    [{'dims_mapping': [[], []], 'partial': [0]}]
    """
    question, hardware = read_case(case), Hardware.load(hardware)
    judge, run = Judge(question), None
    reply: dict[str, Any] = {"id": case.get("id")}
    LOG.info("%s: %s %s on mesh %s", reply["id"], question.node.op, question.direction, question.mesh)
    try:
        answer = _greedy_answer(question)
    except Refusal as refusal:
        _log_tensors(question, judge, dict.fromkeys(judge.given))
        reply["error"] = str(refusal)
    else:
        _log_tensors(question, judge, judge.named(answer))
        run = judge.run(answer)
        reply |= {**_to_json(answer, question), "legal": run is not None}
    if optimal:
        try:
            best, cost = judge.cheapest(hardware, run)
            own = None if run is None else judge.cost(run, hardware)
            reply |= {"cost": own and own / 1e9, "optimal": {**_to_json(best, question), "cost": cost / 1e9}}
        except InputError as error:
            reply |= {"cost": None, "optimal": {"error": str(error)}}
    return reply


def _greedy_answer(case: Case) -> Answer:
    if case.direction == "forward":
        return rules.forward(case.node, case.operands, case.mesh)
    if case.direction == "reverse":
        return rules.reverse(case.node, case.operands, case.results, case.mesh)
    return rules.gradient(case.node, case.operands, case.results[0], case.mesh)


def _to_json(answer: Answer, case: Case) -> dict[str, Any]:
    def spelled(layout: Layout) -> dict[str, Any]:
        placements = {"placements": to_placements(layout, case.mesh)} if case.uses_placements else {}
        return to_dims_mapping(layout, case.mesh) | placements

    return {side: list(map(spelled, layouts)) for side, layouts in answer._asdict().items()}


def _log_tensors(case: Case, judge: Judge, inferred: Mapping[str, Layout | None]) -> None:
    if not LOG.isEnabledFor(logging.INFO):
        return
    for name, after in inferred.items():
        shape = judge.types[name].shape
        outcome = f"{after}, blocks of {list(local_shape(shape, after, case.mesh))}" if after else "refused"
        before = f"{judge.given[name]} -> " if name in judge.given else ""
        LOG.info("  %s, shape %s: %s%s", name, list(shape), before, outcome)
