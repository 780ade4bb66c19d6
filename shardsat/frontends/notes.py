"""Telling the user about the parameters that a model never reads, and the ops that shardsat does not know."""

import warnings
from collections import Counter
from collections.abc import Mapping

from shardsat.base.errors import InputError, Notice, suggest
from shardsat.base.units import format_bytes
from shardsat.graph.graph import Graph
from shardsat.rules.written import rule_for


def report_import(graph: Graph, rules: Mapping[str, str], strict: bool) -> None:
    _report_unknown_ops(graph, rules, strict)
    read = {name for node in graph.nodes for name in node.inputs} | set(graph.outputs)
    if idle := [name for name in graph.parameters if name not in read]:
        size = format_bytes(sum(graph.types[name].nbytes for name in idle))
        message = (
            f"{len(idle)} of the parameters, {size} in all, are never read, such as {idle[0]!r}. They are only stored."
        )
        warnings.warn(message, Notice, stacklevel=3)


def _report_unknown_ops(graph: Graph, rules: Mapping[str, str], strict: bool) -> None:
    foreign = [node.attrs for node in graph.nodes if node.op == "custom"]
    functions = dict.fromkeys(attrs["function"] for attrs in foreign)
    for name in rules:
        if not any(rule_for(function, {name: "given"}) for function in functions):
            raise InputError(f"there is a rule for {name!r}, which the model does not use. {suggest(name, functions)}")
    counts = Counter(attrs["function"] for attrs in foreign if not attrs["rule"])
    if counts:
        listed = ", ".join(f"{function} ({count} op{'s' * (count > 1)})" for function, count in counts.most_common())
        remedy = f"Give a rule, like --rule '{next(iter(counts))}=b s d -> b s d; whole d'"
        if strict:
            raise InputError(f"there is no sharding rule for {listed}. {remedy}, or drop --strict.")
        message = f"there is no sharding rule for {listed}. Such ops run replicated, with no FLOPs counted. {remedy}."
        warnings.warn(message, Notice, stacklevel=4)
