"""The script for each way in which a planned module is called.

The first rank traces the module as it is now, with the call's arguments. If that gives the plan's graph, the plan's
script runs. Otherwise the new graph gets the plan's layouts.
"""

import contextlib
import warnings
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import distributed

from shardsat.base.errors import InputError, Notice, located
from shardsat.base.extras import in_brief
from shardsat.frontends.pytorch.capture import import_module
from shardsat.graph.graph import Graph
from shardsat.planning.adapting import adapted
from shardsat.planning.reopen import Reopened
from shardsat.plans.plan import Plan
from shardsat.runtime.kernels.library import LONG_NAMES
from shardsat.runtime.script import Script, write_script
from shardsat.step.microbatches import microbatch_of
from shardsat.step.program import forward_program
from shardsat.torch.calls import Call, agree, settings_of
from shardsat.torch.step import Step
from shardsat.torch.weights import Weights

_NOTED_TRACES = 8
_UNKNOWN = -1


class Variant(NamedTuple):
    step: Step
    graph: Graph
    """It says what the module returns, and what it writes."""
    inputs: list[str]
    """The graph's names for the call's tensors."""


class _Traced(NamedTuple):
    """What the first rank tells the others."""

    inputs: list[str]
    script: Script | None = None
    """None stands for the plan's own."""
    notes: tuple[str, ...] = ()
    error: str = ""


class Variants:
    def __init__(self, module: Any, plan: Plan, reopened: Reopened, planned: Step, weights: Weights) -> None:
        self._module = module
        self._own_forward = vars(module).get("forward")
        self._plan = plan
        self._reopened = reopened if weights.cluster.is_first else None
        self._planned = planned
        self._weights = weights
        self._known: list[Variant] = []
        self._numbers: dict[Hashable, int] = {}
        self._noted: set[str] = set()
        self._states = {
            name: planned.script.updates[own[0]].state.layout for name, own in planned.script.holders.items()
        }

    def number_for(self, call: Call, own: list[str]) -> int:
        """Checks that the ranks agree. `own` are the tensors of which each has a share."""
        cluster, module = self._weights.cluster, self._module
        mode = f"in {'train' if module.training else 'eval'} mode, {'with' if _trains() else 'without'} gradients"
        number = self._numbers.get(self._key(call), _UNKNOWN) if cluster.is_first else _UNKNOWN
        return agree(cluster, call, mode, own, number)

    def _key(self, call: Call) -> Hashable:
        return call.description, call.form, _trains(), settings_of(self._module)

    def get(self, number: int, given: Call, call: Call) -> Variant:
        """`call` is on the whole batch, and `given` as this rank made it."""
        if number != _UNKNOWN:
            return self._known[number]
        cluster, box = self._weights.cluster, [_Traced([])]
        if cluster.is_first:
            box[0] = self._trace(call)
        distributed.broadcast_object_list(box, cluster.ranks[0], cluster.everyone)
        inputs, script, notes, error = box[0]
        if error:
            raise InputError(error)
        if script is None:
            self._known.append(Variant(self._planned, self._plan.graph, inputs))
        else:
            self._weights.learn(script)
            self._known.append(Variant(self._planned.like(script), script.program.graph, inputs))
        if cluster.is_first:
            self._numbers[self._key(given)] = len(self._known) - 1
        if len(self._known) == _NOTED_TRACES:
            notes += (
                f"the module has been traced {_NOTED_TRACES} times, now for {call.description}. Each new shape, plain "
                "value or attribute takes seconds. Pad to a few lengths, and pass numbers that change as tensors.",
            )
        for note in notes:
            if note not in self._noted:
                self._noted.add(note)
                warnings.warn(note, Notice, stacklevel=2)
        return self._known[-1]

    def _trace(self, call: Call) -> _Traced:
        """Raises nothing, since the other ranks are waiting."""
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always", Notice)
            try:
                with located(f"the call with {call.description}"):
                    graph = self._graph_of(call)
                    script = None if self._is_planned(graph) else self._script_for(graph)
            except InputError as error:
                return _Traced([], error=str(error))
            except Exception as error:
                return _Traced([], error=f"the first rank could not prepare the call ({in_brief(error)}).")
        notes = tuple(
            str(each.message) for each in seen if each.category is Notice and "compiling" not in str(each.message)
        )
        return _Traced(graph.inputs[: len(call.tensors)], script, notes)

    def _graph_of(self, call: Call) -> Graph:
        examples = {path: self._example(path, each) for path, each in call.tensors.items()}
        args, kwargs = call.form.unflatten(call.with_tensors(examples).leaves)
        rules = {node.attrs["function"]: node.attrs["rule"] for node in self._plan.graph.nodes if node.op == "custom"}
        no_autocast = torch.autocast(self._weights.cluster.device.type, enabled=False)
        # A checkpoint around the module would count what tracing saves, and miss it when it runs the module again.
        unwatched = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)
        with torch.inference_mode(False), self._as_it_was(), torch.random.fork_rng([]), no_autocast, unwatched:
            return import_module(self._module, args, rules, keywords=kwargs)

    def _example(self, name: str, tensor: Any) -> Any:
        """Floats have the planned width, to which the step casts them."""
        planned, dtype = self._plan.graph.types.get(name), tensor.dtype
        if planned and planned.is_float and tensor.is_floating_point():
            dtype = getattr(torch, LONG_NAMES[planned.dtype])
        return torch.empty(tensor.shape, dtype=dtype, device="meta", requires_grad=tensor.requires_grad)

    @contextlib.contextmanager
    def _as_it_was(self) -> Iterator[None]:
        """With whole parameters and its own forward pass. Its own hooks run around ours, so they are left out."""
        module, weights, graph = self._module, self._weights, self._plan.graph
        stand_ins = {}
        for name, shape in weights.shapes.items():
            trains = weights[name].requires_grad if name in weights.here else name in graph.requires_grad
            empty = torch.empty(shape, dtype=getattr(torch, LONG_NAMES[graph.types[name].dtype]), device="meta")
            stand_ins[name] = torch.nn.Parameter(empty, trains)
        with contextlib.ExitStack() as stack:

            def swap(table: dict[str, Any], key: str, value: Any) -> None:
                stack.callback(table.__setitem__, key, table[key])
                table[key] = value

            for path, (owner, key) in weights.places.items():
                swap(owner._parameters, key, stand_ins[weights.paths[path]])
            for path, buffer in list(module.named_buffers(remove_duplicate=False)):
                owner, _, key = path.rpartition(".")
                swap(module.get_submodule(owner)._buffers, key, self._example(path, buffer))
            for hooks in ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"):
                swap(vars(module), hooks, type(vars(module)[hooks])())
            swap(vars(module), "forward", self._own_forward)
            if self._own_forward is None:
                del module.forward
            yield

    def _is_planned(self, graph: Graph) -> bool:
        """In training, a plan that was made from a config may leave out all outputs but the loss."""
        planned, program = self._plan.graph, self._planned.script.program
        if program.microbatches > 1 and not self._plan.pipeline:
            planned = microbatch_of(planned, program.microbatches).graph
        outputs = graph.outputs[: len(planned.outputs)] if _trains() and not graph.writes else graph.outputs
        return (
            outputs == planned.outputs
            and graph.writes == planned.writes
            and graph.requires_grad <= planned.requires_grad
            and {name: graph.types[name] for name in graph.inputs}
            == {name: planned.types[name] for name in planned.inputs}
            and [node[:4] for node in graph.making(outputs)] == [node[:4] for node in planned.nodes]
        )

    def _script_for(self, graph: Graph) -> Script:
        assert self._reopened is not None
        plan = self._plan
        has_gradient = graph.outputs[0] in forward_program(graph).needing_gradients()
        trains = plan.options.train and _trains() and has_gradient
        script = write_script(adapted(plan, self._reopened, graph, trains, self._states), self._planned.script.is_fused)
        if script.pipeline:
            check_stages(script)
            if _holders(script) != _holders(self._planned.script):
                raise InputError("its stages would need other parameters than the plan's. Plan with inputs like these.")
        for name, own in script.holders.items():
            if self._weights.is_stored_as_in(script, name):
                self._states.setdefault(name, script.updates[own[0]].state.layout)
        return script


def _trains() -> bool:
    return bool(torch.is_grad_enabled())


def _holders(script: Script) -> set[tuple[str, int]]:
    return {(script.original(name), script.rank_of(name)) for name in script.program.graph.parameters}


def check_stages(script: Script) -> None:
    graph = script.program.graph
    if script.seed:
        raise InputError(
            f"a pipeline starts each backward pass itself, so its first output must be the loss, and "
            f"{graph.outputs[0]!r} is no scalar. Have the module return its loss."
        )
    if needing := graph.requires_grad.intersection(graph.inputs):
        raise InputError(f"a pipeline gives its inputs no gradients, and {min(needing)!r} needs one. Detach it.")
