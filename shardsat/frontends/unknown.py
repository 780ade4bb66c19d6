"""Telling the user about the ops that shardsat does not know."""

import warnings
from collections import Counter
from collections.abc import Mapping

from shardsat.base.errors import InputError, Notice, suggest
from shardsat.graph.graph import Graph
from shardsat.rules.written import rule_for


def report_unknown_ops(graph: Graph, rules: Mapping[str, str], strict: bool) -> None:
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
        warnings.warn(message, Notice, stacklevel=3)
