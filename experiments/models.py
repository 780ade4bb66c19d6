"""Hugging Face models at full size: the time to import and plan each, and its plan beside the usual recipes."""

import json
import tempfile
import time
from pathlib import Path

from study import arguments, plot_bars, write_table

import shardsat


def decoder(kind: str, hidden: int, inner: int, layers: int, heads: int, key_heads: int, vocabulary: int) -> dict:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    return {"model_type": kind, "num_attention_heads": heads, "num_key_value_heads": key_heads, **sizes}


# The published sizes. Where none are given, they are transformers' defaults for the type.
MODELS = {
    "GPT-2": ({"model_type": "gpt2"}, "dp=4,tp=2", 64, 1024),
    "BERT-base": ({"model_type": "bert"}, "dp=4,tp=2", 64, 512),
    "T5-small": ({"model_type": "t5", "decoder_start_token_id": 0}, "dp=4,tp=2", 64, 512),
    "ViT-B/16": ({"model_type": "vit", "num_labels": 1000}, "dp=4,tp=2", 256, None),
    "ResNet-50": ({"model_type": "resnet", "num_labels": 1000}, "dp=4,tp=2", 256, None),
    "Llama-3-8B": (decoder("llama", 4096, 14_336, 32, 32, 8, 128_256), "dp=8,tp=8", 64, 2048),
    "Qwen2-7B": (decoder("qwen2", 3584, 18_944, 28, 28, 4, 152_064), "dp=8,tp=8", 64, 2048),
    "Gemma-7B": ({"model_type": "gemma"}, "dp=8,tp=8", 64, 2048),
    "Mixtral-8x7B": ({"model_type": "mixtral"}, "dp=8,ep=8", 64, 2048),
}


def recipe_ms(comparison: shardsat.Comparison, style: str) -> tuple[float, bool]:
    """Over the whole mesh, with no tensor parallelism."""
    found = min(
        (each for each in comparison.baselines if each.name.startswith(style) and "+" not in each.name),
        key=lambda each: each.cost,
    )
    return found.cost * 1e3, found.fits


def main() -> None:
    given, rows = arguments(__doc__), []
    for name, (config, mesh, batch, seq) in list(MODELS.items())[: 1 if given.quick else None]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            start = time.perf_counter()
            graph = shardsat.load_model(
                folder, train=True, batch=batch, seq=seq, layers=1 if given.quick else None, strict=True
            )
            imported = time.perf_counter() - start
        comparison = shardsat.compare(graph, mesh, train=True, co_shard=True, seed=given.seed)
        plan = comparison.plan
        (replicated, fits), (sharded, _) = (recipe_ms(comparison, each) for each in ("data parallel", "fully sharded"))
        experts = [op.results[0] for op in plan.ops if op.op == "dispatch"]
        rows.append(
            {
                "model": name,
                "mesh": mesh,
                "batch": f"{batch} x {seq}" if seq else batch,
                "import, s": round(imported, 1),
                "search, s": round(plan.search_seconds, 1),
                "gap, %": round(100 * plan.gap, 3),
                "plan, ms": plan.cost * 1e3,
                "data parallel": replicated / 1e3 / plan.cost,
                "it fits": "yes" if fits else "no",
                "fully sharded": sharded / 1e3 / plan.cost,
                "best recipe": comparison.ratio,
                "experts": max(experts, key=experts.count, default=None),
            }
        )
    write_table(given.out, "models", rows)
    plot_bars(
        given.out,
        "models",
        rows,
        ["model"],
        ["data parallel", "fully sharded", "best recipe"],
        "step time over the plan's",
    )


if __name__ == "__main__":
    main()
