"""`calibrate`, on logs in the forms that nccl-tests prints."""

import json
from dataclasses import replace

import pytest

import shardsat
from shardsat import Hardware, InputError, Mesh, Notice
from shardsat.tasks.calibrate.logs import read_log
from tests.oracles import measured

H100 = Hardware.load("h100")
LAB = replace(
    H100, collective_latency=9e-6, node_latency=2e-6, node_efficiency=0.6, node_ramp=40e-6, network_latency=12e-6,
    network_bandwidth=22e9, pooled_efficiency=0.3,
)  # fmt: skip
PROGRAMS = {
    "all_reduce": "all_reduce",
    "all_gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "all_to_all": "alltoall",
    "permute": "sendrecv",
}


def log(kind, nodes, per_node, powers=range(10, 34), named=True, ranks=True, prefix=""):
    count = nodes * per_node
    lines = [f"# Collective test starting: {PROGRAMS[kind]}_perf"] if named else []
    if ranks:
        lines += [
            "# nThread 1 nGpus 1 minBytes 8 maxBytes 8589934592 step: 2(factor) warmup iters: 5",
            "# Using devices",
        ]
        lines += [
            f"#  Rank {rank:2} Group  0 Pid 7 on node{rank // per_node} device  {rank % per_node} [0x07] NVIDIA H100"
            for rank in range(count)
        ]
    lines += ["#  size  count  type  redop  root  time  algbw  busbw #wrong  time  algbw  busbw #wrong"]
    lines += [
        "   0  0  float  none  -1  0.25  0.00  0.00  0  0.23  0.00  0.00  0",
        "...",
    ]
    pieces, operation = 1 if kind in ("all_reduce", "permute") else count, "sum" if "reduce" in kind else "none"
    for power in powers:
        size = 2**power // (8 * count) * 8 * count
        local = size // count if kind == "all_gather" else size
        time = measured.collective_seconds(kind, ["m0"], local, Mesh([count]), replace(LAB, devices_per_node=per_node))
        rate, in_place = size / time / 1e9, "N/A" if kind in ("all_to_all", "permute") else 0
        bus = rate * {"all_reduce": 2 * (count - 1) / count, "permute": 1}.get(kind, (count - 1) / count)
        figures = f"{time * 1e6:.2f} {rate:7.2f} {bus:7.2f}"
        lines.append(
            f"{size:12} {size // 8 // pieces:12}    double  {operation}  -1  {figures}  0  {figures}  {in_place}"
        )
    return "".join(f"{prefix}{line}\n" for line in lines)


def written(tmp_path, *texts, encoding="utf-8"):
    path = tmp_path / "nccl.log"
    path.write_text("".join(texts), encoding=encoding)
    return path


def test_enough_runs_give_back_every_constant_and_a_file_that_plans(cli, tmp_path):
    runs = [
        log(kind, *shape) for kind in ("all_reduce", "all_gather") for shape in ((1, 2), (1, 4), (1, 8), (4, 1), (4, 8))
    ]
    status, out, err = cli("calibrate", written(tmp_path, *runs), "-o", tmp_path / "lab.json")
    found = Hardware.load(tmp_path / "lab.json")
    assert (status, err.startswith("wrote"), "not determined" in out) == (0, True, False), out
    numbers = [name for name, value in LAB.to_json().items() if isinstance(value, float)]
    assert [getattr(found, name) for name in numbers] == pytest.approx(
        [getattr(LAB, name) for name in numbers], rel=0.02
    )
    assert (tmp_path / "lab.fit.png").read_bytes().startswith(b"\x89PNG")
    assert cli("plan", "mlp", "--mesh", "16", "--hardware", tmp_path / "lab.json")[0] == 0


def test_it_says_what_the_logs_could_not_determine_and_leaves_that_alone(cli, tmp_path):
    found = json.loads(cli("calibrate", written(tmp_path, log("all_gather", 4, 1, range(28, 34))), "--json")[1])
    assert (found["fitted"], len(found["undetermined"])) == (["network_bandwidth"], 6)
    assert found["hardware"]["network_bandwidth"] == pytest.approx(22e9, rel=0.01)
    assert found["hardware"]["node_efficiency"] == H100.node_efficiency and found["median_error"] < 0.01


@pytest.mark.parametrize("kind", PROGRAMS)
def test_a_run_that_does_not_name_its_collective_is_known_by_its_columns(kind, tmp_path):
    named = read_log(written(tmp_path, log(kind, 2, 4)), H100).timings
    with pytest.warns(Notice, match=f"columns are those of {kind}"):
        assert read_log(written(tmp_path, log(kind, 2, 4, named=False)), H100).timings == named
    assert (len(named), named[0].collective, named[0].group[:3]) == (24, kind, (8, 2, 4))


@pytest.mark.parametrize("kind", ["all_reduce", "all_gather"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_excerpt_from_a_launcher_tells_its_ranks_by_its_figures(kind, encoding, tmp_path):
    whole = read_log(written(tmp_path, log(kind, 2, 8)), H100).timings
    excerpt = log(kind, 2, 8, named=False, ranks=False, prefix="   [1,0]<stdout>:").replace("\n", "\r\n")
    with pytest.warns(Notice) as notes:
        assert read_log(written(tmp_path, excerpt, encoding=encoding), H100).timings == whole
    assert any("16 on 2 nodes of 8" in str(note.message) for note in notes)


def test_other_collectives_and_other_gpus_get_a_note(tmp_path):
    other = log("all_reduce", 1, 8).replace("all_reduce_perf", "broadcast_perf")
    with pytest.warns(Notice) as notes:
        found = shardsat.calibrate(written(tmp_path, other, log("all_gather", 1, 8)), "a100")
    assert len(found.timings) == 24
    assert ["broadcast" in str(notes[0].message), "H100" in str(notes[1].message)] == [True, True]


@pytest.mark.parametrize(("text", "words"), [("", "no rows of timings"), (log("all_reduce", 1, 8)[:900], "no rows")])
def test_a_file_with_no_timings_is_refused(text, words, tmp_path):
    with pytest.raises(InputError, match=f"nccl.log: .*{words}"):
        shardsat.calibrate([written(tmp_path, text)])


def with_ranks(hosts, per_host, in_a_group, group_of, bus_rate, name="NVIDIA H100"):
    """An all-reduce at that bus bandwidth."""
    lines = ["# Collective test starting: all_reduce_perf"]
    for rank in range(hosts * per_host):
        lines.append(f"#  Rank {rank} Group {group_of(rank)} Pid 7 on box{rank // per_host} device 0 [0x07] {name}")
    for size in (2**power for power in range(28, 34)):
        time = 50 + size * 2 * (in_a_group - 1) / in_a_group / bus_rate * 1e6
        lines.append(f"{size} {size // 4} float sum -1 {time:.1f} 1.0 1.0 0 {time:.1f} 1.0 1.0 0")
    return "\n".join(lines) + "\n"


def test_split_groups_run_side_by_side(tmp_path):
    found = shardsat.calibrate(written(tmp_path, with_ranks(2, 8, 2, lambda rank: rank % 8, 47.5e9)))
    assert found.timings[0].group[:3] == (2, 2, 1)
    assert found.hardware.network_bandwidth == pytest.approx(50e9, rel=0.02)


def test_the_hosts_of_a_rack_are_one_node_and_a_slow_run_does_not_narrow_the_ports(tmp_path):
    runs = [
        with_ranks(18 * racks, 4, 72 * racks, lambda _: 0, rate, "GB200")
        for racks, rate in ((1, 850e9), (2, 820e9), (8, 200e9))
    ]
    with pytest.warns(Notice, match="fill racks of 18"), pytest.warns(Notice, match="still off by"):
        found = shardsat.calibrate(written(tmp_path, *runs), "gb200")
    assert {each.group[:3] for each in found.timings} == {(72, 1, 72), (144, 2, 72), (576, 8, 72)}
    assert "node_efficiency" in found.fitted and found.hardware.network_bandwidth > 820e9 / 72 * 0.99
