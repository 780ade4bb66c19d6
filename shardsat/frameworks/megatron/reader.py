"""Reading Megatron-LM's flags."""

import re

from shardsat.base.errors import InputError
from shardsat.frameworks.flags import Script
from shardsat.frameworks.job import RunningJob

_DEGREES = {
    "tp": "tensor-model-parallel-size",
    "pp": "pipeline-model-parallel-size",
    "cp": "context-parallel-size",
    "ep": "expert-model-parallel-size",
    "micro_batch": "micro-batch-size",
}
_SIZES = {
    "layers": "num-layers",
    "hidden": "hidden-size",
    "feed_forward": "ffn-hidden-size",
    "heads": "num-attention-heads",
    "key_heads": "num-query-groups",
    "head_width": "kv-channels",
    "experts": "num-experts",
    "routes": "moe-router-topk",
}
_STAGES = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
_MOST_LAYOUT_LETTERS = 20_000
_MOST_REPEATS = 1000
# The launcher's flags, those that describe the model, and those that change no step's price.
_HARMLESS = re.compile(
    r"nnodes|nproc-per-node|node-rank|master-.*|rdzv-.*|standalone|distributed-(backend|timeout.*)"
    r"|(padded-)?vocab-.*|max-position-embeddings|position-embedding-type|(use-)?(rotary|rope)-.*|normalization"
    r"|norm-epsilon|swiglu|.*-bias(-linear)?|untie-.*|group-query-attention|.*-dropout|make-vocab-.*|use-flash-attn"
    r"|use-mcore-models|moe-(grouped-gemm|aux-loss-coeff|router-load-balancing-type)|(min-)?lr(-.*)?|adam-.*"
    r"|weight-decay|clip-grad|init-method-.*|seed|.*loss-scale.*|hysteresis|train-(iters|samples)|exit-.*|eval-.*"
    r"|(.*-)?(data|tokenizer|log|logging|tensorboard|wandb|save|load|ckpt|dataloader)(-.*)?|split|merge-file|num-workers"
    r"|finetune|eod-mask-loss"
)


def read_flags(text: str) -> RunningJob:
    reader = _Reader(text)
    if reader.flags.keys().isdisjoint([*_DEGREES.values(), "global-batch-size"]):
        raise InputError(
            "it is neither a DeepSpeed config nor Megatron's flags, such as --micro-batch-size 1. "
            "Give one of those, or a recipe like dp=16,tp=8,zero=1,sp."
        )
    return reader.job()


class _Reader(Script):
    """It keeps track of the flags that it has looked at. All others are named in a note."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._heeded: set[str] = set()

    def text(self, flag: str) -> str | None:
        self._heeded.add(flag)
        return super().text(flag)

    def has(self, *flags: str) -> bool:
        self._heeded.update(flags)
        return not self.flags.keys().isdisjoint(flags)

    def job(self) -> RunningJob:
        job = RunningJob({key: self.number(flag) for key, flag in _DEGREES.items()}, self._devices())
        job.batch, job.seq = self.number("global-batch-size"), self.number("seq-length")
        job.model = {name: size for name, flag in _SIZES.items() if (size := self.number(flag))}
        job.dtype = "bf16" if self.has("bf16") else "f16" if self.has("fp16") else None
        job.recipe["sp"] = self.has("sequence-parallel")
        for read in (self._weights, self._chunks, self._recomputation, self._attention_and_experts):
            read(job)
        job.unmodelled += [
            f"--{flag}" for flag in self.flags if flag not in self._heeded and not _HARMLESS.fullmatch(flag)
        ]
        return job

    def _devices(self) -> int | None:
        nodes, per_node = (Script.text(self, flag) or "" for flag in ("nnodes", "nproc-per-node"))
        if re.fullmatch(r"\d{1,9} \d{1,9}", f"{nodes or 1} {per_node}"):
            return int(nodes or 1) * int(per_node)
        return self.number_of("WORLD_SIZE")

    def _weights(self, job: RunningJob) -> None:
        strategy, zero = self.text("data-parallel-sharding-strategy"), int(self.has("use-distributed-optimizer"))
        if self.has("use-megatron-fsdp", "use-custom-fsdp", "use-torch-fsdp2"):
            zero = _STAGES.get(strategy or "", 3)
        job.recipe["zero"], job.copies = zero, self.number("num-distributed-optimizer-instances") or 1
        if self.has("overlap-param-gather") != self.has("overlap-grad-reduce") and zero == 1:
            job.unmodelled.append("the lack of --overlap-param-gather")
        if not self.has("overlap-grad-reduce") and zero < 2:
            job.options["overlap"] = 0.0
        is_narrow = self.has("grad-reduce-in-bf16")
        if self.has("accumulate-allreduce-grads-in-fp32") or (job.dtype == "bf16" and not is_narrow):
            job.options["reduce_dtype"] = "f32"
        if (optimizer := self.text("optimizer")) == "sgd":
            job.options["optimizer"] = optimizer
        elif optimizer not in (None, "adam"):
            job.unmodelled.append(f"--optimizer {optimizer}")

    def _chunks(self, job: RunningJob) -> None:
        ranks, layers = job.recipe["pp"] or 1, job.model.get("layers")
        first, last = (self.number(f"decoder-{end}-pipeline-num-layers") for end in ("first", "last"))
        opens, closes = (self.has(f"account-for-{end}-in-pipeline-split") for end in ("embedding", "loss"))
        per_chunk = self.number("num-layers-per-virtual-pipeline-stage")
        chunks, layout = (
            self.number("num-virtual-stages-per-pipeline-rank") or 1,
            self.text("pipeline-model-parallel-layout"),
        )
        if ranks == 1:
            return
        if layout:
            job.recipe["stages"] = _stages_of(layout)
        elif not (first or last or opens or closes or per_chunk):
            job.recipe["interleave"] = chunks
        elif layers is None:
            raise InputError("the stages depend on --num-layers, which is missing. Add it.")
        else:
            slots = layers + opens + closes
            chunks = max(1, slots // ranks // per_chunk) if per_chunk else chunks
            rest = (slots - (first or 0) - (last or 0)) // max(1, ranks - bool(first) - bool(last))
            if ranks * chunks > slots:
                raise InputError(
                    f"{ranks} ranks with {chunks} chunks each are too many for {layers} layers. Use fewer."
                )
            stages = [count // chunks for count in [first or rest, *[rest] * (ranks - 2), last or rest]] * chunks
            job.recipe["stages"] = (stages[0] - opens, *stages[1:-1], stages[-1] - closes)

    def _recomputation(self, job: RunningJob) -> None:
        granularity, method = self.text("recompute-granularity"), self.text("recompute-method")
        count = self.number("recompute-num-layers") or 1
        if self.has("recompute-activations") or granularity == "selective":
            job.recipe["recompute"] = "selective"
            job.unmodelled.append("which modules are recomputed (the price is for attention and all cheap ops)")
            self.has("recompute-modules")
        elif granularity == "full" or self.has("checkpoint-activations"):
            job.recipe["recompute"] = "block"
            per_chunk = job.model.get("layers", 0) / (job.recipe["pp"] or 1)
            if not 0 < per_chunk <= count if method == "block" else count > 1:
                job.unmodelled.append(f"--recompute-num-layers {count} (the price is for every layer, one at a time)")

    def _attention_and_experts(self, job: RunningJob) -> None:
        way, tp = self.text("cp-comm-type") or "p2p", job.recipe["tp"] or 1
        if (job.recipe["cp"] or 1) > 1:
            job.recipe["cp_by"] = "heads" if way == "a2a" else "keys"
            if way not in ("a2a", "all_gather", "allgather"):
                job.unmodelled.append(f"--cp-comm-type {way} (the price is for gathered keys)")
        if (own := self.number("expert-tensor-parallel-size") or tp) != tp and (
            own > 1 or (job.recipe["ep"] or 1) < tp
        ):
            job.unmodelled.append(f"--expert-tensor-parallel-size {own}")
        if self.text("moe-token-dispatcher-type") not in (None, "alltoall"):
            job.unmodelled.append("--moe-token-dispatcher-type (the price is for all-to-all)")


def _stages_of(layout: str) -> tuple[int, ...]:
    """`Et*3|(t*4|)*6,t*5L`: a bar ends a chunk, and each t is a layer."""

    def repeated(match: re.Match[str]) -> str:
        return match[1] * min(int(match[2][:9]), _MOST_LAYOUT_LETTERS // len(match[1]) + 1)

    letters = layout.replace(",", "")
    for pattern in (r"([EtmL|])\*(\d+)", r"\(([EtmL|]+)\)\*(\d+)"):
        letters = re.sub(pattern, repeated, letters, count=_MOST_REPEATS)
    if not re.fullmatch(r"[EtmL|]+", letters) or len(letters) >= _MOST_LAYOUT_LETTERS:
        raise InputError(f"cannot read the layout {layout[:80]!r}. Write it like 'Et*3|(t*4|)*6,t*5L'.")
    return tuple(chunk.count("t") for chunk in letters.split("|"))
