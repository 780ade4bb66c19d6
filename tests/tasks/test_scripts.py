"""Launch scripts are read as Bash expands them, and what cannot be known is asked for."""

import random
import subprocess
import warnings
from pathlib import Path

import pytest

from shardsat import InputError, Notice
from shardsat.frameworks.file import read_job
from shardsat.frameworks.script.interpreter import Script

pytestmark = pytest.mark.filterwarnings("ignore::shardsat.Notice")
NUMBERS, TEXTS = ("TP", "PP", "SIZE"), ("MODE", "EXTRA")


class RandomScript:
    def __init__(self, seed):
        self.draw = random.Random(seed)

    def pick(self, *makers):
        chosen = self.draw.choice(makers)
        return chosen() if callable(chosen) else chosen

    def digit(self):
        return str(self.draw.randint(1, 9))

    def expression(self, depth=2):
        if not depth:
            return self.pick(self.digit, *NUMBERS, *(f"${name}" for name in NUMBERS), "${TP}", "010", "0x1f")
        one, other = self.expression(depth - 1), self.expression(depth - 1)
        sign = self.pick("+", "-", "*", "<", ">=", "==", "&&", "||", "&", "|")
        return self.pick(
            f"{one} {sign} {other}",
            f"({one}) {sign} ({other})",
            f"({one}) / {self.digit()}",
            f"({one}) % {self.digit()}",
            f"2**{self.digit()}",
            f"({one} > 3 ? {other} : 4)",
        )

    def number(self):
        name = self.pick(*NUMBERS)
        return self.pick(
            self.digit(),
            f"${name}",
            f'"${{{name}}}"',
            f"${{ABSENT:-{self.digit()}}}",
            f"${{{name}:-3}}",
            f"$(({self.expression()}))",
            f"$(expr ${name} + 2)",
            "${#ARGS[@]}",
        )

    def text(self):
        name = self.pick(*TEXTS)
        return self.pick(
            "fast",
            '""',
            "'--bf16 $TP'",
            f'"${name} --seed ${{TP}}"',
            '"${ABSENT:-"a b"}"',
            f'"${{{name}:+--set}}"',
            f"${{{name}%t}}",
            "a\\ b",
        )

    def condition(self):
        number, name = self.pick(*NUMBERS), self.pick(*TEXTS)
        return self.pick(
            f"[ ${number} -gt {self.digit()} ]",
            f'[ "${name}" = fast ]',
            f'[ -z "${name}" ]',
            f"[[ ${name} == f* || ${number} -le 3 ]]",
            f'[ -n "${name}" -a ${number} -ne 2 ]',
            f"(( {self.expression(1)} ))",
            f"! test ${number} -eq 1",
            "false",
        )

    def simple(self):
        number, name = self.pick(*NUMBERS), self.pick(*TEXTS)
        return self.pick(
            f"{number}={self.number()}",
            f"export {name}={self.text()}",
            f"{name}+={self.text()}",
            f"ARGS+=(--size {self.number()} {self.text()})",
            f"(( {number} += 2 ))",
            f': "${{LATE:={self.digit()}}}"',
            f"widen {self.digit()}",
        )

    def statement(self, depth=2):
        if not depth:
            return self.simple()
        one, other = self.statement(depth - 1), self.statement(depth - 1)
        return self.pick(
            self.simple,
            f"{one}  # TP=7\n{other}",
            f"if {self.condition()}; then\n{one}\nelif {self.condition()}; then\n{self.simple()}\nelse\n{other}\nfi",
            f"{self.condition()} && {self.simple()}",
            f"{self.condition()} || {{\n{one}\n}}",
            f'case "$MODE" in\nfa*|slow)\n{one}\n;;\n*)\n{other}\n;;\nesac',
            f"for each in 1 2; do\n{one}\nARGS+=($each)\ndone",
            f"(\n{one}\n)",
        )

    def __str__(self):
        start = "TP=2; PP=4; SIZE=1; MODE=fast; EXTRA=; ARGS=(--first)\nwiden() { local TP=$1; SIZE=$((SIZE + TP)); }"
        end = 'train --tp $TP --pp="$PP" \\\n  ${SIZE} $MODE "$EXTRA" "${ARGS[@]}" ${LATE:-none}'
        return "\n".join([start, *(self.statement() for _ in range(4)), end])


@pytest.mark.parametrize("seed", range(150))
def test_a_random_script_is_read_as_bash_expands_it(seed):
    text = str(RandomScript(seed))
    printing = "train() { printf '%s\\0' \"$@\"; }\n"
    done = subprocess.run(["bash", "-c", printing + text], env={"PATH": "/usr/bin:/bin"}, capture_output=True)
    (command,) = (each for each in Script(text, Path("run.sh")).commands if each.words[0] == "train")
    assert command.words[1:] == done.stdout.decode().split("\0")[:-1], text


def job_of(text, folder):
    (folder / "run.sh").write_text(text)
    return read_job(folder / "run.sh")


LAUNCH = "python pretrain_gpt.py --micro-batch-size 1 --tensor-model-parallel-size"
SLURM = "#!/bin/bash\n#SBATCH --nodes=16\n#SBATCH --ntasks-per-node 8 # one a GPU\n#SBATCH --gres=gpu:h100:8\n"


@pytest.mark.parametrize(
    ("text", "devices"),
    [
        (f"{SLURM}srun {LAUNCH} 2", 128),
        (f"{SLURM}srun -N 2 {LAUNCH} 2", 16),
        (f"{SLURM}srun torchrun --nnodes $SLURM_NNODES --nproc_per_node=4 {LAUNCH} 2", 64),
        (f'{SLURM}CMD="{LAUNCH} 2"\nsrun bash -c "$CMD"', 128),
        (f"mpirun -np 24 {LAUNCH} 2", 24),
        (f"torchrun --nnodes $(wc -l < hosts) --nproc-per-node 8 {LAUNCH} 2", None),
        (f"torchrun --nnodes 1:4 --nproc-per-node 8 {LAUNCH} 2", None),
        (f"echo start\n#SBATCH --ntasks 4\nsrun {LAUNCH} 2", None),
    ],
)
def test_the_devices_are_the_launchers_or_are_left_open(text, devices, tmp_path):
    job = job_of(text, tmp_path)
    assert (job.devices, job.recipe["tp"]) == (devices, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{LAUNCH} $TP", r"depends on \$TP, which the script does not set"),
        (f"{LAUNCH} $(nproc)", r"depends on the output of `\$\(nproc\)`"),
        (f"TP=1\nif [ -f big ]; then TP=8; fi\n{LAUNCH} $TP", r"depends on `\[ -f big \]`"),
        (f'[ -d x ] && MORE="--sequence-parallel"\n{LAUNCH} 2 $MORE', "--sequence-parallel depends on"),
        (f"source site.sh\n{LAUNCH} ${{TP:-2}}", "`source site.sh` may set"),
        (f"{LAUNCH} 2 $(cat more)", "flags at line 1 depend on"),
        (f"for tp in 1 2; do {LAUNCH} $tp; done", "which of the jobs at line 1"),
        (f"{LAUNCH} 2 \\ \n  --bf16", "line 2 starts with a flag"),
        (f"if true; then\n{LAUNCH} 2", "is not Bash that can be read"),
        (f"while true; do A=$A$A.; done\n{LAUNCH} 2", "loops or grows for too long"),
        (f"f() {{ f; }}; f\n{LAUNCH} 2", "nests too deeply"),
    ],
)
def test_what_cannot_be_known_is_asked_for(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        job_of(text, tmp_path)


def test_a_doubt_about_what_has_no_price_does_not_matter_and_nothing_is_run(tmp_path):
    text = f"touch {tmp_path}/ran\nif [ -d x ]; then DATA=$(touch {tmp_path}/ran); fi\n{LAUNCH} 4 --data-path $DATA"
    with warnings.catch_warnings(action="error"):
        assert job_of(text, tmp_path).recipe["tp"] == 4
    assert not (tmp_path / "ran").exists()


def test_a_file_beside_the_script_is_followed_and_a_default_is_named(tmp_path):
    (tmp_path / "sizes.sh").write_text("TP=${TP:-4}\n")
    with pytest.warns(Notice, match=r"nothing in the environment for \$TP"):
        assert job_of(f'source "$(dirname "$0")/sizes.sh"\n{LAUNCH} $TP', tmp_path).recipe["tp"] == 4
