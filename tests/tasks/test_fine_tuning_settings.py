"""Fine-tuning and offloading in the settings of transformers, DeepSpeed, accelerate and PEFT."""

import json

import pytest

import shardsat
from shardsat import InputError, Notice

pytestmark = pytest.mark.filterwarnings("ignore::shardsat.Notice")
GRAPH = shardsat.load_model("llama3-8b", train=True, layers=2, batch=8, seq=512)
FULL = "dp=4,zero=3,micro_batch=1,recompute=full"
JOBS = [
    ("transformers", "dp=2", {"lora": 8, "base_dtype": "nf4", "optimizer": "adam8bit"}, '"bnb_4bit_quant_type": "nf4"'),
    (
        "transformers",
        "dp=1",
        {"lora": 8, "base_dtype": "int8", "master_weights": False},
        '"autocast_adapter_dtype": false',
    ),
    ("transformers", FULL, {"lora": 4, "lora_targets": "q_proj,v_proj"}, '"r": 4'),
    ("transformers", "dp=2", {"optimizer": "adafactor"}, '"optim": "adafactor"'),
    ("transformers", FULL, {"master_weights": True}, '"fsdp_mixed_precision": true'),
    ("transformers", FULL, {"offload": "optimizer,parameters,activations"}, '"fsdp_cpu_offload": true'),
    ("deepspeed", FULL, {"lora": 8, "base_dtype": "nf4"}, '"bnb_4bit_quant_storage": "bfloat16"'),
    ("deepspeed", FULL, {"offload": "optimizer,parameters"}, '"offload_param"'),
    ("deepspeed", "dp=4,zero=2", {"offload": "optimizer", "master_weights": False}, '"bf16_optimizer_states": true'),
    ("deepspeed", "dp=4,zero=2", {"optimizer": "muon"}, '"type": "Muon"'),
    ("deepspeed", "dp=4,zero=1", {"optimizer": "adam8bit"}, '"zero_allow_untested_optimizer": true'),
]


@pytest.mark.parametrize(("target", "recipe", "options", "setting"), JOBS)
def test_an_export_is_read_back_as_the_same_job(target, recipe, options, setting, tmp_path, recwarn):
    plan = shardsat.estimate(GRAPH, recipe, train=True, target=target, **options)
    (path := tmp_path / "config.json").write_text(text := shardsat.export(plan, target))
    again = shardsat.estimate(GRAPH, path)
    assert setting in text and not [each for each in recwarn if "not modelled" in str(each.message)]
    for key in ("step_seconds", "peak_memory_bytes", "host_memory_bytes", "trainable_parameters"):
        assert getattr(again, key) == pytest.approx(getattr(plan, key), rel=1e-3), key


def test_adapters_stay_whole_under_transformers_and_narrow_under_deepspeed():
    name = "model.layers.0.mlp.up_proj.lora_B.default.weight"
    plans = [shardsat.estimate(GRAPH, FULL, train=True, lora=8, target=each) for each in ("transformers", "deepspeed")]
    assert [(str(each.tensors[name]), each.graph.types[name].dtype) for each in plans] == [
        ("[-, -]", "f32"),
        ("[dp, -]", "bf16"),
    ]


@pytest.mark.parametrize(
    ("settings", "offload", "master_weights"),
    [
        ("FSDP\nfsdp_config:\n  fsdp_offload_params: true", ("optimizer", "parameters"), True),
        (
            "DEEPSPEED\ndeepspeed_config:\n  zero_stage: 2\n  offload_optimizer_device: cpu",
            ("optimizer",),
            True,
        ),
        ("MULTI_GPU", (), False),
    ],
)
def test_accelerate(settings, offload, master_weights, tmp_path):
    (path := tmp_path / "a.yaml").write_text(f"num_processes: 2\nmixed_precision: bf16\ndistributed_type: {settings}\n")
    options = shardsat.estimate(GRAPH, path).options
    assert (options.offload, options.master_weights) == (offload, master_weights)


def test_the_config_that_peft_saves(tmp_path):
    import peft

    peft.LoraConfig(r=4, target_modules=["q_proj"], lora_dropout=0.1, task_type="CAUSAL_LM").save_pretrained(tmp_path)
    with pytest.warns(Notice, match="are not modelled: lora_dropout.$"):
        plan = shardsat.estimate(GRAPH, path := tmp_path / "adapter_config.json", devices=1)
    assert plan.trainable_parameters == 2 * 4 * 2 * 4096
    path.write_text(json.dumps({"peft_type": "LORA", "target_modules": ["q_proj"]}))
    assert shardsat.estimate(GRAPH, path, devices=1).options.lora == peft.LoraConfig().r
    path.write_text(json.dumps({"peft_type": "IA3"}))
    with pytest.raises(InputError, match="only 'LORA' can be priced"):
        shardsat.estimate(GRAPH, path, devices=1)


@pytest.mark.filterwarnings("ignore::shardsat.Notice")
@pytest.mark.parametrize(
    ("modules", "priced"), [("core_attn", "none"), ("moe_act", "cheap"), ("core_attn moe_act", "selective")]
)
def test_megatron_keeps_the_experts_activations_unless_they_are_named(modules, priced, tmp_path):
    flags = "--bf16 --micro-batch-size 1 --num-experts 8 --moe-grouped-gemm --recompute-granularity selective"
    (path := tmp_path / "flags.txt").write_text(f"{flags} --recompute-modules {modules}")
    graph = shardsat.load_model("mixtral-8x7b", train=True, layers=1, batch=1, seq=128)
    assert shardsat.estimate(graph, path, devices=1).options.recompute == priced
