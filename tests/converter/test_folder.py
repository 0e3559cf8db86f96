"""Nothing is lost: each write fault here is a real one, in a forked process."""

import os
import resource
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

import unjit
from unjit.converter.cli import main
from unjit.converter.output import folder as folders
from unjit.converter.output.report import foreign_changes

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture
def source(saved):
    return saved(nn.Linear(64, 200), torch.rand(200, 64))


@pytest.fixture
def out(saved, tmp_path):
    """An earlier result, of another model."""
    return unjit.convert(saved(nn.Linear(2, 2), torch.rand(2)), tmp_path / "results" / "out").folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def start(work):
    if pid := os.fork():
        return pid
    status = 99
    try:
        torch.set_num_threads(1)
        work()
        status = 0
    except SystemExit as stop:
        status = stop.code or 0
    except KeyboardInterrupt:
        status = 130
    finally:
        sys.stderr.flush()
        os._exit(status)


def finish(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def command(*args):
    sys.argv = ["unjit", *map(str, args)]
    main()


def test_an_untouched_result_is_replaced(source, out):
    (out / "__pycache__").mkdir()
    (out / "__pycache__" / "model.pyc").touch()
    unjit.convert(source, out)
    assert "200" in (out / "model.py").read_text()
    assert os.listdir(out.parent) == ["out"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model.py", "model.py has been changed"),
        ("weights.safetensors", "weights.safetensors has been changed"),
        ("train.py", "did not write: train.py"),
        ("report.json", "did not write"),
    ],
)
def test_somebodys_work_needs_force(source, out, name, message):
    with (out / name).open("ab") as file:
        file.write(b"# mine\n")
    before = contents(out)
    with pytest.raises(unjit.InputError, match=message):
        unjit.convert(source, out)
    assert contents(out) == before
    unjit.convert(source, out, force=True)
    assert unjit.check(out, source)
    assert (contents(out)[name] == before[name]) == (name == "train.py")


def tree(folder):
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_force_in_a_project_replaces_only_what_unjit_writes(saved, tmp_path):
    project = tmp_path / "project"
    for name in (".git/refs/tags", "data", "extra"):
        (project / name).mkdir(parents=True)
    for name in (".git/HEAD", "train.py", "extra/mine.txt", "model.onnx"):
        (project / name).write_text(name)
    (project / "link").symlink_to("data")
    before, inode = tree(project), project.stat().st_ino
    first = saved(nn.Linear(2, 2), torch.rand(2), _extra_files={"labels.txt": "cat"})
    with pytest.raises(unjit.InputError, match="leaves all else"):
        unjit.convert(first, project)
    unjit.convert(first, project, force=True, to=["ncnn"])
    assert {"extra/labels.txt", "model.ncnn.bin"} < tree(project).keys()
    second = saved(nn.Linear(3, 2), torch.rand(3))
    unjit.convert(second, project, force=True)
    after = tree(project)
    assert before.items() < after.items()
    added = sorted(after.keys() - before.keys())
    assert added == ["check.py", "model.py", "reference.pt", "report.html", "report.json", "weights.safetensors"]
    assert project.stat().st_ino == inode
    assert unjit.check(project, second)


@pytest.mark.parametrize("obstacle", ["out", "out/model.py/notes.txt", "out/report.json/notes.txt", "out/extra"])
def test_force_replaces_no_folder_with_a_file_and_no_file_with_a_folder(saved, tmp_path, obstacle):
    source = saved(nn.Linear(2, 2), torch.rand(2), _extra_files={"labels.txt": "cat"})
    (tmp_path / obstacle).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / obstacle).write_text("mine")
    before = tree(tmp_path)
    with pytest.raises(unjit.InputError, match="is in the way"):
        unjit.convert(source, tmp_path / "out", force=True)
    assert tree(tmp_path) == before


def test_no_staged_file_is_mapped_or_open_when_the_folder_is_renamed(source, tmp_path):
    """Windows would refuse."""
    held = []

    def look(step):
        if step.startswith("Finishing"):
            process = psutil.Process()
            held.append(
                [each.path for each in (*process.memory_maps(), *process.open_files()) if ".unjit-" in each.path]
            )

    unjit.convert(source, tmp_path / "out", to=["ncnn"], progress=look)
    assert held == [[]]


def test_an_empty_folder_is_somebodys_work(source, out):
    (out / "data").mkdir()
    with pytest.raises(unjit.InputError, match="did not write: data"):
        unjit.convert(source, out)


def test_an_edit_made_during_the_conversion_survives(source, out):
    def edit(step):
        if step == "Verifying":
            (out / "model.py").write_text("mine")

    with pytest.raises(unjit.InputError, match="has been changed"):
        unjit.convert(source, out, progress=edit)
    assert (out / "model.py").read_text() == "mine"


def test_not_even_force_replaces_the_source_or_the_current_folder(source, out, monkeypatch):
    monkeypatch.chdir(out)
    for place in (source, source.parent, out, out.parent):
        with pytest.raises(unjit.InputError, match="would replace"):
            unjit.convert(source, place, force=True)
    assert source.is_file()


def test_a_source_without_an_extension_gets_another_folder(source, monkeypatch):
    monkeypatch.chdir(source.parent)
    assert unjit.convert(source.rename("net")).folder == Path("net_unjit")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.parametrize("when", ["Writing the weights", "Verifying", "Finishing"])
def test_a_signal_leaves_the_old_folder(source, out, number, when):
    def strike(step):
        if step.startswith(when):
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.raise_signal(number)

    before = contents(out)
    assert finish(start(lambda: unjit.convert(source, out, progress=strike))) in (130, -signal.SIGKILL)
    assert contents(out) == before
    assert len(os.listdir(out.parent)) == (2 if number == signal.SIGKILL else 1)
    unjit.convert(source, out)
    assert os.listdir(out.parent) == ["out"]


def test_a_kill_at_any_moment_of_the_swap_leaves_one_folder_whole(tmp_path):
    def swap_forever():
        destination = folders.Destination(tmp_path / "out", force=True)
        while True:
            with destination.staging() as scratch:
                (scratch / "new").mkdir()
                for name in "abc":
                    (scratch / "new" / name).write_text(scratch.name)
                destination.receive(scratch / "new")

    for delay in range(20):
        pid = start(swap_forever)
        while not (tmp_path / "out").exists():
            time.sleep(0.01)
        time.sleep(0.01 + delay / 1000)
        os.kill(pid, signal.SIGKILL)
        finish(pid)
        found = contents(tmp_path / "out")
        assert (sorted(found), len(set(found.values()))) == (["a", "b", "c"], 1)


@pytest.mark.parametrize("room", [100, 20_000, 100_000])  # too little for the code, the weights, the reference
def test_running_out_of_room_leaves_the_old_folder(source, out, room):
    reader, writer = os.pipe()

    def convert():
        sys.stderr = os.fdopen(writer, "w")
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        command("convert", source, "-o", out)

    before = contents(out)
    assert finish(start(convert)) == 2
    assert f"cannot write {out}: File too large" in os.read(reader, 1000).decode()
    assert contents(out) == before
    assert os.listdir(out.parent) == ["out"]


def test_an_unwritable_folder_is_a_clear_error(source):
    def drop_privileges_and_write(parent):
        if os.geteuid() == 0:
            os.seteuid(65534)
        with pytest.raises(unjit.InputError, match="Permission denied"), folders.Destination(parent / "out").staging():
            pass

    with tempfile.TemporaryDirectory() as parent:
        os.chmod(parent, 0o555)
        assert finish(start(lambda: drop_privileges_and_write(Path(parent)))) == 0
        assert os.listdir(parent) == []
    with pytest.raises(unjit.InputError, match=r"cannot write .*Not a directory"):
        unjit.convert(source, source / "out")


def test_conversions_at_once_leave_one_whole_result(saved, tmp_path):
    sources = [saved(nn.Linear(width, 2), torch.rand(width)) for width in (2, 3, 4, 5)]
    out = tmp_path / "results" / "out"
    pids = [start(lambda source=source: [unjit.convert(source, out) for _ in range(3)]) for source in sources]
    assert [finish(pid) for pid in pids] == [0] * 4
    assert foreign_changes(out) is None
    assert unjit.check(out)
    assert os.listdir(out.parent) == ["out"]
