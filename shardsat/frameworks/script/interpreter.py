"""Following a script's statements. Where a condition cannot be decided, both ways are followed and then merged."""

import fnmatch
import functools
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from shardsat.base.errors import InputError, located
from shardsat.base.files import read_text
from shardsat.frameworks.script.conditions import tested
from shardsat.frameworks.script.slurm import slurm_variables
from shardsat.frameworks.script.unknowns import MARK, Doubt, Truth, negated
from shardsat.frameworks.script.words import Variables, Words, quoted, source_of

_SILENT = ("echo", "printf", "cd", "mkdir", "ulimit", "trap", "true", ":")
"""They launch nothing, and are taken to succeed."""
_SETS_UP_SOFTWARE = re.compile(r"activate|bashrc|profile|conda")

_Statement = Callable[[], Truth]


class Command(NamedTuple):
    words: list[str]
    line: int
    variables: Variables
    starter: list[str]
    """The words that start the shell in which it runs, such as `srun bash`."""


class Script:
    """As it runs with no arguments. `commands` are all that it may start."""

    def __init__(self, text: str, path: Path) -> None:
        slurm = slurm_variables(text := _as_saved_on_unix(text))
        variables = {name: [str(count)] for name, count in (slurm or {}).items()}
        self._words = Words(variables | {"0": [path.name], "BASH_SOURCE": [path.name]}, slurm is not None)
        self.unknowns = self._words.unknowns
        self.commands: list[Command] = []
        self.failure: str | None = None
        """The latest `exit` that reports one."""
        self._folder, self._functions = path.parent, dict[str, Node]()
        self._is_reached = True
        self._jumps: dict[str, list[Variables]] = {}
        """By the word that jumps, such as `break`: the states that are on their way to its target."""
        self._outer: Variables = {}
        """What the locals of the running function hide."""
        self._starter: list[str] = []
        self._cause = ""
        """Of the latest condition that could not be decided."""
        self._line: int | None = None
        """Of the script's own statement, while text from elsewhere is followed."""
        try:
            self._follow(text)
        except RecursionError:
            raise InputError("the script nests too deeply to be read. Give a file with only its flags.") from None

    def _follow(self, text: str) -> Truth:
        self.unknowns.spend(len(text))
        root = Parser(Language(tree_sitter_bash.language())).parse(f"{text}\n".encode()).root_node
        if root.has_error:
            while faulty := next((each for each in root.children if each.has_error), None):
                root = faulty
            raise InputError(
                f"line {self._line or root.start_point[0] + 1} is not Bash that can be read, at {quoted(root)}. "
                "Correct it, or give a file with only the flags."
            )
        return self._all(root.named_children)

    def _follow_at(self, node: Node, text: str) -> Truth:
        outer, self._line = self._line, self._line or node.start_point[0] + 1
        status, self._line = self._follow(text), outer
        return status

    def _all(self, nodes: Iterable[Node]) -> Truth:
        status: Truth = True
        for node in nodes:
            if self._is_reached and node.is_named and node.type != "comment":
                self.unknowns.spend()
                status = self._statement(node)
        return status

    def _statement(self, node: Node) -> Truth:
        match node.type:
            case "command":
                return self._command(node, [])
            case "redirected_statement":
                return self._redirected(node)
            case "variable_assignment":
                self._assign(node)
            case "declaration_command":
                self._declare(node)
            case "unset_command":
                self._words.variables |= {name: [] for name in self._words.split(node.named_children)}
            case "function_definition":
                self._functions[source_of(node.named_children[0])] = node.children_by_field_name("body")[0]
            case "test_command":
                return tested(node, self._words)
            case "negated_command":
                return negated(self._all(node.children))
            case "list":
                return self._list(node)
            case "if_statement":
                return self._if([node, *(each for each in node.children if each.type.endswith("_clause"))])
            case "case_statement":
                value = self._words.text(node.children_by_field_name("value")[0])
                return self._case(value, [each for each in node.children if each.type == "case_item"])
            case "for_statement" | "while_statement" | "c_style_for_statement":
                self._until("break", lambda: self._loop(node))
            case "subshell":
                return self._in_subshell(lambda: self._all(node.children))
            case "pipeline":
                return [self._in_subshell(functools.partial(self._all, [each])) for each in node.children][-1]
            case _ if node.children and node.children[0].type == "((":
                return self._is_nonzero(self._words.spliced(node, node.start_byte + 2, node.end_byte - 2))
            case _:
                return self._all(node.children)
        return True

    def _is_nonzero(self, expression: str) -> Truth:
        doubts = self.unknowns.within(number := self._words.number(expression))
        return Doubt(doubts[0].cause) if doubts else number != "0"

    def _assign(self, node: Node, is_number: bool = False) -> None:
        words, (target, sign, *given) = self._words, node.children
        name, appends = source_of(target).partition("[")[0], sign.type == "+="
        before = words.variables.get(name, []) if appends else []
        if given and given[0].type == "array":
            elements = (each for each in given[0].named_children if each.type != "comment")
            words.variables[name] = before + words.split(elements)
            return
        value = "".join([*before[:1], *map(words.text, given)])
        self.unknowns.spend(len(value))
        if target.type == "subscript":
            words.variables[name] = [self.unknowns.mark(quoted(node))]
        else:
            words.assign(name, words.number(value) if is_number else value)

    def _declare(self, node: Node) -> None:
        is_number = any(re.fullmatch(r"-\w*i\w*", source_of(each)) for each in node.named_children)
        for each in node.named_children:
            if node.children[0].type == "local" and each.type.startswith("variable_"):
                name = source_of(each.child_by_field_name("name") or each)
                self._outer.setdefault(name, self._words.array(name))
                self._words.variables |= {name: []} if each.type == "variable_name" else {}
            if each.type == "variable_assignment":
                self._assign(each, is_number)
            elif each.type not in ("variable_name", "comment"):
                for name, equals, value in (word.partition("=") for word in self._words.split([each])):
                    if doubts := self.unknowns.within(name):
                        self._words.unread = doubts[0].cause
                    self._words.variables |= {name: [value]} if equals else {}

    def _redirected(self, node: Node) -> Truth:
        """The parser takes the arguments that follow a redirection for further files."""
        body, redirections = node.children_by_field_name("body"), node.children_by_field_name("redirect")
        further = [word for each in redirections for word in each.children_by_field_name("destination")[1:]]
        return self._command(body[0], further) if body and body[0].type == "command" else self._all(body)

    def _command(self, node: Node, further: list[Node]) -> Truth:
        words = self._words.split([*node.children_by_field_name("name"), *node.children_by_field_name("argument")])
        words += self._words.split(further)
        name, *arguments = words or [":"]
        if name in self._functions:
            return self._call(self._functions[name], arguments)
        if (status := self._built_in(node, name, arguments)) is not None:
            return status

        def start() -> Truth:
            self._all(each for each in node.children if each.type == "variable_assignment")
            line, starter = self._line or node.start_point[0] + 1, self._starter
            self.commands.append(Command(words, line, dict(self._words.variables), starter))
            for at, text in enumerate(arguments):
                if re.fullmatch(r"-[a-z]?c|--wrap", words[at]) and " --" in text and "python" not in name:
                    self._starter = starter + words[:at]
                    self._follow_at(node, text)
            self._starter = starter
            return Doubt(f"whether {quoted(node)} succeeds")

        status = self._in_subshell(start)
        self._is_reached = name != "exec" or not arguments
        return status

    def _built_in(self, node: Node, name: str, arguments: list[str]) -> Truth | None:
        variables = self._words.variables
        match name:
            case "false" | "getopts":
                return False
            case "test":
                return tested(node, self._words)
            case "eval":
                return self._follow_at(node, " ".join(arguments))
            case "let":
                return self._is_nonzero(",".join(arguments))
            case "source" | ".":
                self._source(node, "".join(arguments[:1]))
            case "read" | "mapfile" | "readarray":
                variables |= {each: [self.unknowns.mark(quoted(node))] for each in arguments if each.isidentifier()}
                return Doubt(quoted(node))
            case "set":
                variables |= {"@": arguments[arguments.index("--") + 1 :]} if "--" in arguments else {}
            case "shift":
                count = int(arguments[0][:9]) if arguments and arguments[0].isdecimal() else 1
                variables |= {"@": variables["@"][count:]} if "@" in variables else {}
            case "exit" | "return" | "break" | "continue":
                self._jumps.get(name, []).append(dict(variables))
                self._is_reached, succeeds = False, arguments in ([], ["0"])
                if name == "exit" and not succeeds:
                    self.failure = f"line {self._line or node.start_point[0] + 1}"
                return succeeds
            case _ if name not in _SILENT:
                return None
        return True

    def _source(self, node: Node, name: str) -> None:
        if _SETS_UP_SOFTWARE.search(name):
            return
        if MARK.search(name) or not os.path.isfile(path := self._folder / name):
            self._words.unread = quoted(node)
            return
        with located(name):
            self._until("return", lambda: self._follow_at(node, _as_saved_on_unix(read_text(path))))

    def _call(self, body: Node, arguments: list[str]) -> Truth:
        outer, callers = self._outer, self._words.variables.get("@")
        self._outer, self._words.variables["@"] = {}, arguments
        status = self._until("return", lambda: self._all([body]))
        self._words.variables.pop("@", None)
        self._words.variables |= self._outer | ({} if callers is None else {"@": callers})
        self._outer = outer
        return status

    def _in_subshell(self, statement: _Statement) -> Truth:
        self.unknowns.spend(len(before := dict(self._words.variables)))
        jumps, self._jumps = self._jumps, {}
        status = statement()
        self._words.variables, self._jumps, self._is_reached = before, jumps, True
        return status

    def _list(self, node: Node) -> Truth:
        first, sign, second = (each for each in node.children if each.type != "comment")
        status, wanted = self._all([first]), sign.type == "&&"
        return self._branch(status if wanted else negated(status), lambda: self._all([second]), lambda: not wanted)

    def _if(self, clauses: list[Node]) -> Truth:
        parts = [each for each in clauses[0].children if not each.type.endswith("_clause")] if clauses else []
        if (then := next((at for at, each in enumerate(parts) if each.type == "then"), None)) is None:
            return self._all(parts)
        return self._branch(self._all(parts[:then]), lambda: self._all(parts[then:]), lambda: self._if(clauses[1:]))

    def _case(self, value: str, items: list[Node], falls_through: bool = False) -> Truth:
        if not items:
            return True
        given = items[0].children_by_field_name("value")
        patterns = [self._words.pattern(each) for each in given]
        matches: Truth = falls_through or "*" in patterns or any(fnmatch.fnmatchcase(value, each) for each in patterns)
        if not matches and (doubts := self.unknowns.within("".join([value, *patterns]))):
            matches = Doubt(doubts[0].cause)

        def taken() -> Truth:
            status, end = self._all(each for each in items[0].children if each not in given), items[0].children[-1].type
            return self._case(value, items[1:], end == ";&") if end in (";&", ";;&") else status

        return self._branch(matches, taken, lambda: self._case(value, items[1:]))

    def _loop(self, node: Node) -> Truth:
        words, field = self._words, node.children_by_field_name

        def arithmetic(name: str) -> Truth:
            parts = field(name)
            return not parts or self._is_nonzero(words.spliced(node, parts[0].start_byte, parts[-1].end_byte))

        def body() -> Truth:
            return self._until("continue", lambda: self._all(field("body"))) if self._is_reached else True

        if node.type == "for_statement":
            for value in words.split(field("value")):
                words.variables[source_of(field("variable")[0])] = [value]
                if doubts := self.unknowns.within(value):
                    self._repeat(functools.partial(Doubt, doubts[0].cause), body)
                else:
                    body()
        elif node.type == "c_style_for_statement":
            arithmetic("initializer")
            self._repeat(lambda: arithmetic("condition"), lambda: [body(), arithmetic("update")][0])
        elif node.children[0].type == "until":
            self._repeat(lambda: negated(self._all(field("condition"))), body)
        else:
            self._repeat(lambda: self._all(field("condition")), body)
        return True

    def _repeat(self, condition: _Statement, body: _Statement) -> None:
        """Once the number of turns is unknown, they go on until no further variable is in doubt."""
        before: Variables | None = None
        changed: set[str] | None = None
        while self._is_reached:
            goes_on = condition()
            if not (goes_on if isinstance(goes_on, bool) else goes_on.usual is not False):
                return
            if goes_on is True and before is None and not self._jumps["break"]:
                body()
                continue
            before = dict(self._words.variables) if before is None else before
            self._branch(Doubt(goes_on.cause if isinstance(goes_on, Doubt) else self._cause), body, lambda: True)
            if changed == (changed := {name for name, own in self._words.variables.items() if before.get(name) != own}):
                return

    def _branch(self, condition: Truth, taken: _Statement, passed: _Statement) -> Truth:
        if isinstance(condition, bool) or not self._is_reached:
            return taken() if condition else passed()
        self.unknowns.spend(len(before := dict(self._words.variables)))
        first, second = (passed, taken) if condition.usual is False else (taken, passed)
        failure, self.failure, self._cause = self.failure, None, condition.cause
        status = first()
        # A script that gives up when it lacks a value is run with one.
        gives_up, self.failure = self.failure and not self._is_reached, self.failure or failure
        if condition.usual is not None and not gives_up:
            return status
        states = [self._words.variables] * self._is_reached
        self._words.variables, self._is_reached = before, True
        other = second()
        self._cause = condition.cause
        self._merge(states)
        return other if other == status or not states else Doubt(condition.cause)

    def _until(self, jump: str, statement: _Statement) -> Truth:
        """The statement's end is the target of that jump."""
        outer, self._jumps = self._jumps, self._jumps | {jump: []}
        status, states, self._jumps = statement(), self._jumps[jump], outer
        is_doubtful = len(states) + self._is_reached > 1
        self._merge(states)
        return Doubt(self._cause) if is_doubtful else status

    def _merge(self, states: list[Variables]) -> None:
        """Into the present one."""
        words = self._words
        for state in states:
            present, words.variables = words.variables, state
            for name in present.keys() | state.keys() if self._is_reached else ():
                if present.get(name) != state.get(name):
                    both_ways = (each[name] if name in each else words.unset(name) for each in (state, present))
                    state[name] = self.unknowns.either(self._cause, *both_ways)
            self._is_reached = True


def _as_saved_on_unix(text: str) -> str:
    return MARK.sub("?", re.sub(r"\r\n?", "\n", text))
