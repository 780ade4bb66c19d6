"""What each framework holds and fuses, under the settings that we export. docs/frameworks.md gives the reasons."""

from typing import Literal, NamedTuple

from shardsat.pipeline.names import PLAIN, SCHEDULE_NAMES

Kernels = Literal["fused", "eager"]
Loss = Literal["plain", "chunked"]
Recompute = Literal["none", "cheap", "selective", "block", "auto"]
OWN = "shardsat"
LOSS_CHUNKS = 8
_BUCKET_ELEMENTS, _LEAST_BUCKETS = 5 * 10**8, 32


class Software(NamedTuple):
    """Bytes are for each element. A default of None leaves the choice to the cost model or to the weights."""

    kernels: Kernels | None = None
    loss: Loss = "plain"
    reduce_dtype: str | None = None
    master_weights: bool = True
    """These four are the defaults of the options."""
    runs_modules: bool = False
    """Whether it runs the model's own code, in which a norm is many ops, under autograd."""
    saved_logit_bytes: int = 0
    """What a fused loss saves, beside the logits."""
    always_copies_weights: bool = False
    """Whether its optimizer has a copy of them even if that has no more bits."""
    narrows_adapters: bool = False
    """Whether it casts them to the model's dtype. PEFT makes them in 32 bits."""
    keeps_adapters_whole: bool = False
    """Whether they are added after the model is sharded."""
    sgd_master_weights: bool = False
    sgd_momentum: bool = False
    frees_gradients: bool = False
    """Whether a gradient takes no room until the backward pass makes it."""
    keeps_sharded_gradients: bool = False
    """Whether that is not so where the weight is gathered for use."""
    keeps_gathered_experts: bool = False
    """Whether their weights stay whole until the backward pass, since autograd saves a view of them."""
    saves_linear_inputs: bool = False
    """Whether it does so even for a frozen weight, whose gradient is all that would read them."""
    update_bytes: int = 0
    """The copies of a narrow gradient that it makes for the update."""
    repacks_gradients: bool = False
    """Whether it keeps only its own part of them for the update, and flattens that if its weights are whole."""
    pipeline_update_bytes: int = 0
    """The same in a pipeline, of any gradient."""
    moves_layers: bool = False
    """Whether it gathers weights, and scatters gradients, a whole layer at a time."""
    copies_layers: bool = False
    """Whether it makes those copies also of what is not sharded, as FSDP2 does."""
    buckets: int = 0
    """How many it sets aside for gradients on their way, and for weights that it fetches ahead."""
    keeps_receive_buffers: bool = False
    """One for each microbatch, at each end of each chunk of a pipeline."""
    narrow_weight_bytes: int = 0
    """The copies that it keeps of a weight whose products are narrow. Under ZeRO they take the weight's place."""
    saves_narrow_inputs: bool = False
    """Whether such a product saves its input in 8 bits."""
    weighs_inside_experts: bool = False
    """Whether it applies the router's shares before the experts' last product, and so need not save their results."""
    adds_up_in_products: bool = False
    """Whether the product that makes a weight's gradient also adds it to those of earlier microbatches."""
    recomputes_modules: bool = False
    """Whether, short of whole layers, it can make again only the experts' activations and attention's scores."""
    hidden_tp: float = 0.5
    """Under `tp_overlap`, the share of that traffic which runs beside compute."""
    hidden_sends: float = 0.0
    """The same of an interleaved pipeline's sends."""
    waits_for_weights: bool = False
    """Whether it gathers the new weights in its optimizer's step, where no compute hides that."""
    schedules: tuple[str, ...] = (PLAIN,)
    """Those that it runs."""
    speed_ups: tuple[str, ...] = ()
    """The options, of those that hide or spare the activations' traffic, which it has."""
    splits_under_autograd: bool = False
    """Whether all that a split backward pass reads is kept until its second half ends."""
    captures_simple_steps: bool = False
    """Whether it makes a CUDA graph of a step that has no pipeline and no experts."""
    overlap_buffers: int = 1
    """How many gathered activations it sets aside for `tp_overlap`."""

    def update_copy_bytes(self, gradient_bytes: int) -> int:
        return 0 if gradient_bytes >= 4 else self.update_bytes if self.master_weights else self.update_bytes // 2


SOFTWARE = {
    OWN: Software(schedules=SCHEDULE_NAMES),
    "megatron": Software(
        saved_logit_bytes=4, sgd_master_weights=True, sgd_momentum=True, update_bytes=4, moves_layers=True,
        narrow_weight_bytes=2, saves_narrow_inputs=True, weighs_inside_experts=True, adds_up_in_products=True,
        recomputes_modules=True, hidden_tp=0.9, hidden_sends=0.9, overlap_buffers=10,
        speed_ups=("tp_overlap", "ep_overlap", "dispatcher", "ring_attention"),
    ),
    "torchtitan": Software(
        loss="chunked", reduce_dtype="f32", frees_gradients=True, pipeline_update_bytes=4, moves_layers=True,
        copies_layers=True, keeps_receive_buffers=True, schedules=SCHEDULE_NAMES, splits_under_autograd=True,
        speed_ups=("tp_overlap",), captures_simple_steps=True,
    ),
    "deepspeed": Software(
        "eager", runs_modules=True, sgd_master_weights=True, frees_gradients=True, keeps_sharded_gradients=True,
        keeps_gathered_experts=True, update_bytes=4, repacks_gradients=True, buckets=2, waits_for_weights=True,
        always_copies_weights=True, narrows_adapters=True, saves_linear_inputs=True,
    ),
    "transformers": Software(
        "eager", runs_modules=True, master_weights=False, frees_gradients=True, moves_layers=True, copies_layers=True,
        buckets=1, keeps_adapters_whole=True,
    ),
    "paddle-parallelize": Software("eager", runs_modules=True),
}  # fmt: skip


def kernels_for(schedule: str, software: Software) -> Kernels | None:
    """Those that it needs, if any. Autograd cannot split the backward pass of a compiled layer."""
    return "eager" if software.splits_under_autograd and schedule != PLAIN else None


def bucket_elements(parameters: int) -> int:
    """DeepSpeed's usual size, but only a small share of a small model."""
    return max(1, min(_BUCKET_ELEMENTS, parameters // _LEAST_BUCKETS))
