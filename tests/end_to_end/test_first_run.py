"""A first run from a folder that cannot hold the compiled kernels."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba

import shardsat


def test_a_read_only_install_compiles_once_and_says_so(tmp_path):
    package = tmp_path / "shardsat"
    shutil.copytree(Path(shardsat.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    for folder in {source.parent for source in package.rglob("*.py")}:
        (folder / "__pycache__").touch()  # Permissions would not stop root, but a file in the folder's place does.
    problem = {"nodes": {"costs": [[3, 1], [2, 7]]}, "edges": {"nodes": [[0, 1]], "costs": [[0, 0, 9, 0]]}}
    (tmp_path / "two.json").write_text(json.dumps({"problem": problem}))
    environment = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"}
    environment |= {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache"), "PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-m", "shardsat", "solve", "two.json"]
    first, second = (
        subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True) for _ in range(2)
    )
    assert first.stdout.startswith("optimal: cost 5,") and second.stdout.startswith("optimal: cost 5,")
    assert first.stderr.startswith("note: compiling") and second.stderr == ""


def test_a_users_own_numba_function_compiles_with_no_note(recwarn):
    made = {}
    exec("def double(x): return 2 * x", made)  # It has no module.
    assert numba.njit(made["double"])(2) == 4 and not recwarn
