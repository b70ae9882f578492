"""What differs between shells, consoles and containers."""

import contextlib
import io
import itertools
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import recipes
from recipes import cli, machine, progress
from recipes.goals import busy
from recipes.models import load_checkpoint


def test_a_tilde_in_an_output_is_the_home_folder(trained, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    with contextlib.chdir(tmp_path):
        recipes.compress(trained, "sample", out="~/small", eval_rows=40, batch_size=np.int64(2))
        recipes.save(load_checkpoint(trained).model, "~/model.h5")
        recipes.export_onnx(recipes.load("~/model.h5"), "~/model.onnx", tokenizer="~/small")
        assert recipes.Report.load("~/small").batch_size == 2
    assert (tmp_path / "home" / "model.onnx").exists() and not (tmp_path / "~").exists()


def test_the_command_prints_to_a_console_that_lacks_some_letters(monkeypatch):
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    monkeypatch.setattr(cli, "_notebooks", lambda folder: folder.name)
    assert cli.main(["notebooks", "日"]) == 0 and console.buffer.getvalue().strip() == rb"\u65e5"


def test_text_from_the_environment_is_not_taken_for_true(trained, tokenizer, tmp_path):
    with pytest.raises(recipes.InputError, match="trust_code='false' is not True or False"):
        load_checkpoint(trained, trust_code="false")
    with pytest.raises(recipes.InputError, match="trust_code"):
        recipes.evaluate(tmp_path / "model.onnx", "sample", trust_code="false")
    with pytest.raises(recipes.InputError, match="is not True or False"):
        recipes.export_onnx(load_checkpoint(trained), tmp_path / "model.onnx", tokenizer)


def test_free_memory_is_within_a_containers_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_MEMORY_LIMIT", limit := tmp_path / "memory.max")
    limit.write_text("max\n")
    assert machine.free_memory() > 1000
    limit.write_text("1000\n")
    assert machine.free_memory() == 0


@pytest.fixture
def container(tmp_path, monkeypatch):
    """A machine of 8 cores with two hyperthreads each. The result writes its cgroup files."""

    def write(contents):
        for name, text in contents.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(machine, "_MEMORY_LIMIT", tmp_path / "memory.max")
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "_CPUS", tmp_path)
    monkeypatch.setattr(machine, "allowed_cpus", lambda: set(range(16)))
    monkeypatch.setattr(machine.joblib, "cpu_count", lambda: 16)
    monkeypatch.setattr(machine.psutil, "cpu_count", lambda logical: 8)
    write({f"cpu{n}/topology/thread_siblings_list": n // 2 for n in range(16)})
    write({"own": "4:memory:/pod/job\n2:cpu,cpuacct:/pod/job\n0::/pod/job"})
    return write


@pytest.mark.parametrize(
    "name", ["memory/memory.limit_in_bytes", "memory/pod/memory.limit_in_bytes", "pod/job/memory.max"]
)
def test_a_memory_limit_is_found_in_either_version_of_cgroups(container, name):
    container({"memory/pod/job/memory.limit_in_bytes": 2**63 - 4096})
    assert machine.free_memory() > 1000
    container({name: 1000})
    assert machine.free_memory() == 0 and machine.total_memory() == 1000


@pytest.mark.parametrize(
    ("contents", "cores"),
    [
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "1200000 100000"}, 8),
        ({"pod/cpu.max": "250000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
        ({"cpu/pod/job/cpu.cfs_quota_us": 50000, "cpu/pod/job/cpu.cfs_period_us": 100000}, 1),
    ],
)
def test_cores_are_physical_and_within_the_quota(container, contents, cores):
    container(contents)
    assert machine.usable_cores() == cores


def test_two_hyperthreads_in_an_affinity_mask_are_one_core(container, monkeypatch):
    monkeypatch.setattr(machine, "allowed_cpus", lambda: {0, 1, 2, 3})
    assert machine.usable_cores() == 2


@pytest.mark.parametrize(
    ("threads", "taken", "notices"),
    [(4, [0.2] * 9, 0), (4, [2, 2, 0] * 3, 0), (1, [2] * 9, 0), (64, [0.5] * 9, 0), (4, [2] * 9, 1), (1, [3.6] * 9, 1)],
)
def test_busy_cores_are_named_once_and_only_if_they_slow_the_run(monkeypatch, capsys, threads, taken, notices):
    monkeypatch.setenv("RECIPES_PROGRESS", "1")
    monkeypatch.setattr(machine, "allowed_cpus", lambda: {0, 1, 2, 3})
    monkeypatch.setattr(busy, "_taken_by_others", lambda *_: taken)
    with busy.watch_cores(threads):
        pass
    assert capsys.readouterr().err.count("Other programs are using") == notices


def test_a_runs_own_work_and_other_cores_are_not_counted_as_busy(monkeypatch):
    monkeypatch.setenv("RECIPES_PROGRESS", "1")
    monkeypatch.setattr(busy, "SECONDS", 0)
    monkeypatch.setattr(busy.psutil, "cpu_percent", lambda percpu: [100, 100, 100])
    clocks = {"monotonic": itertools.count().__next__, "process_time": itertools.count(step=2).__next__}
    monkeypatch.setattr(busy, "time", SimpleNamespace(**clocks))
    assert next(busy._taken_by_others({0, 1}, threading.Event())) == 0


def test_control_characters_dont_reach_the_terminal(monkeypatch, capsys):
    monkeypatch.setenv("RECIPES_PROGRESS", "1")
    monkeypatch.setattr(progress, "DELAY", 0)
    name = "日\x1b[2J\x9b\n\u202e\udcff"
    progress.notice(name)
    progress.bar(name, 1).close()
    assert capsys.readouterr().err.count(r"日\x1b[2J\x9b\n\u202e\udcff") == 2


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf8_keep_the_result(trained, tmp_path):
    data, out = tmp_path / "caf\udce9.csv", tmp_path / "r\udce9sultat"
    data.write_text("text,label\n" + "".join(f"a good film {n},{n % 2}\n" for n in range(40)))
    report = recipes.compress(replace(load_checkpoint(trained), name="mod\udce8le"), data, out=out)
    assert recipes.Report.load(out).files == report.files and "mod" in (out / "README.md").read_text(encoding="utf-8")
    recipes.fine_tune(trained, "sample", epochs=1, train_rows=8, out=out / "tuned")
    assert (out / "tuned" / "tokenizer.json").exists()
