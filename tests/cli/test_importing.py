"""The time limit, signals and the progress line, while a model is imported."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
from unittest import mock

import pytest
import torch

import shardsat
from shardsat.base.deadline import Deadline, already_spent
from shardsat.cli import importing
from shardsat.frontends.watch import long_import, watched_by

# As some libraries do, it swallows whatever is raised inside it.
STUBBORN = """
import os, time
def make():
    os.write(1, b"started\\n")
    while True:
        try:
            time.sleep(1)
        except BaseException:
            pass
"""


def start(folder, *flags, stderr=subprocess.PIPE):
    (folder / "model.py").write_text(STUBBORN)
    job = ["plan", f"{folder / 'model.py'}:make", "--mesh", "2", "-o", folder / "plan.json", *flags]
    command, environment = [sys.executable, "-m", "shardsat", *job], os.environ | {"TERM": "xterm", "COLUMNS": "400"}
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, env=environment)


def finish(process):
    try:
        return process.communicate(timeout=60)[1]
    finally:
        process.kill()


def test_sigterm_ends_an_import(tmp_path):
    process = start(tmp_path)
    process.stdout.readline()
    process.terminate()
    assert finish(process) == b"interrupted while importing the model. Nothing was written.\n"
    assert (process.returncode, os.listdir(tmp_path)) == (143, ["model.py"])


def test_a_terminal_shows_the_import_and_gets_its_cursor_back_after_ctrl_c(tmp_path):
    screen, terminal = pty.openpty()
    process = start(tmp_path, stderr=terminal)
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    finish(process)
    shown = b""
    while process.returncode == 130 and b"Nothing was written" not in shown:
        shown += os.read(screen, 2**16)
    os.close(screen), os.close(terminal)
    assert b"importing the model: running" in shown and b"\x1b[?25hinterrupted" in shown


def test_the_time_limit_ends_an_import(tmp_path):
    process = start(tmp_path, "--time-limit", "0.2")
    assert b"0.2 s ran out while importing the model. Raise --time-limit." in finish(process)
    assert process.returncode == 4


@pytest.mark.parametrize(("limit", "is_long", "left"), [(30, True, 20), (60, False, 50), (8, False, 6), (0, True, 0)])
def test_the_search_gets_what_is_left_of_the_time(limit, is_long, left):
    watch = importing.ImportWatch(mock.Mock(), 100, limit)
    with mock.patch.object(importing, "time", mock.Mock(monotonic=lambda: 110)):
        if is_long:
            with watch.long_import():
                pass
        with already_spent(watch.spent):
            assert Deadline(limit).seconds == left


def test_tracing_counts_the_layers():
    class Stack(torch.nn.ModuleList):
        def forward(self, x):
            return self[1](self[0](x))

    said = []
    with watched_by(lambda: contextlib.nullcontext(said.append)), long_import("loading"):
        shardsat.from_torch(Stack(torch.nn.Linear(2, 2) for _ in range(2)), [torch.ones(2, 2)])
    assert said[2:4] == ["tracing layer 1 of 2", "tracing layer 2 of 2"]
