"""Real TensorRT-RTX in another Python. With no GPU it parses and builds."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import trt_bisect as tb
from tests.models import bisect_case, chain, locate, node_names, normal, parse, text
from tests.pythons import left_running, program, through_shell, upset
from trt_bisect.backends.trt_settings import as_command
from trt_bisect.cli import main
from trt_bisect.graph import external
from trt_bisect.judge.memory import MemoryLimit
from trt_bisect.trials.link import connection, link, worker
from trt_bisect.trials.runner import Runner
from trt_bisect.trials.workers import Workers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs a POSIX shell and /proc")
HEALTHY = ("match", "unchecked")


def test_a_release_with_only_numpy_beside_it_is_bisected(tmp_path):
    python = program("rtx-1.5")
    assert subprocess.run([python, "-c", "import onnx"], capture_output=True).returncode
    report = bisect_case("gridsample_5d", target=tb.TensorRT(python=python))
    assert (report.verdict, report.stage, report.culprit.name) == ("fails", "parse", "sample")
    assert "TensorRT-RTX 1.5" in text(report) and "Cuda Runtime" not in text(report)
    assert report.workaround.nodes == ["sample"]
    assert report.workaround.target.python == python
    folder = report.reproducer.save(tmp_path / "r")
    assert not [x.name for x in folder.iterdir() if b".pythons" in x.read_bytes()]
    replay = [folder / "reproduce.py"]
    assert subprocess.run([python, *replay], capture_output=True).returncode == 1
    assert subprocess.run([program("rtx-1.6"), *replay], capture_output=True).returncode == 0
    assert main(["rerun", str(folder), "--python", python]) == 1


def test_the_cache_tells_releases_apart(tmp_path):
    python = tmp_path / "python"
    python.touch(0o755)
    reports = []
    for release in ("rtx-1.5", "rtx-1.5", "rtx-1.6"):
        python.write_text(f'#!/bin/sh\nexec "{program(release)}" "$@"\n')
        target = tb.TensorRT(python=python)
        reports.append(bisect_case("gridsample_5d", target=target, workaround=False))
    assert [(x.verdict == "fails", x.builds > 0) for x in reports] == [
        (True, True),
        (True, False),
        (False, True),
    ]


@pytest.mark.parametrize("case", ["if_transpose_resize", "axes_need_folding"])
def test_it_finds_what_this_python_does_in_spite_of_banners(rtx, tmp_path, case):
    noisy = through_shell('echo Welcome; printf "no newline"; echo motd >&2; exec "$@"')
    target = upset(tmp_path, 'print("chatter"); os.write(1, b"\\0\\xff")', noisy)
    here, there = (bisect_case(case, target=x, cache=None, workers=2) for x in (None, target))
    assert (there.verdict, there.stage, there.culprit) == (here.verdict, here.stage, here.culprit)
    assert node_names(there) == node_names(here)
    assert there.workaround.description == here.workaround.description


@pytest.mark.parametrize(
    ("action", "stage", "words"),
    [("ctypes.string_at(0)", "crash", "SIGSEGV"), ("time.sleep(600)", "timeout", "within 1.5 s")],
)
def test_a_crash_or_a_hang_is_traced_and_leaves_nothing(rtx, tmp_path, action, stage, words):
    (scratch := tmp_path / "scratch").mkdir()
    python = ["env", f"TMPDIR={scratch}", sys.executable]
    target = upset(tmp_path, f'"T1" in nodes and {action}', python)
    report = locate(chain(2), target=target, timeout=1.5 if stage == "timeout" else None)
    assert (report.stage, report.culprit.name) == (stage, "T1") and words in text(report)
    assert (left_running(scratch), list(scratch.iterdir())) == ([], [])


def test_a_budget_ends_a_build_there(rtx, tmp_path):
    target = upset(tmp_path, "time.sleep(600)", ["env", f"TMPDIR={tmp_path}", sys.executable])
    report = tb.bisect(chain(2), target=target, max_seconds=3)
    assert (report.verdict, left_running(tmp_path)) == ("inconclusive", [])


def test_a_hang_in_freeing_an_engine_is_no_finding(rtx, tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "_SECONDS_TO_FREE", 0.3)
    target = upset(tmp_path, "Build.__del__ = lambda _: time.sleep(600)")
    with Runner(target) as runner:
        assert not any(runner.run(chain(n), [{"x": normal(2, 8)}]).failure for n in (1, 2))


def heavy(blocks=4, width=256):
    lines = " ".join(f"t{n + 1} = MatMul(t{n}, w{n})" for n in range(blocks))
    weights = {f"w{n}": normal(width, width, seed=n) / 16 for n in range(blocks)}
    return parse(
        f"(float[1, {width}] t0) => (float[1, {width}] t{blocks}) {{ {lines} }}", **weights
    )


def with_weights_in_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(external, "_LARGEST_TAKEN_IN", 0)
    onnx.save(heavy(), tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    model = onnx.load(tmp_path / "m.onnx", load_external_data=False)
    for weight in external.weights(model):
        external.set_folder(weight, tmp_path)
    return model


def test_each_weight_is_sent_once_though_workers_crash(rtx, tmp_path):
    counting = through_shell(f'tee -a "{tmp_path}/sent" | "$@"')
    target = upset(tmp_path, '"T3" in nodes and ctypes.string_at(0)', counting)
    report = locate(model := heavy(), target=target)
    assert report.culprit.name == "T3" and report.builds > 4
    # And our own code, and one weight in FP16 for the control in that type.
    code = len(json.dumps(connection._sources()))
    assert (tmp_path / "sent").stat().st_size < model.ByteSize() + code + 50_000 + 2**17


def test_the_time_on_a_slow_link_is_no_time_out(rtx):
    relay = (
        "import os, time\n"
        "while data := os.read(0, 2**16): time.sleep(len(data) / 250e3); os.write(1, data)"
    )
    slow = through_shell(f"'{sys.executable}' -c '{relay}' | \"$@\"")
    assert locate(heavy(), target=tb.TensorRT(python=slow), timeout=3).verdict in HEALTHY


def test_weights_in_a_file_of_their_own_are_sent_and_removed(rtx, tmp_path, monkeypatch):
    model = with_weights_in_a_file(tmp_path, monkeypatch)
    (scratch := tmp_path / "scratch").mkdir()
    check = f"assert [x.stat().st_size for x in Path({str(scratch)!r}).glob('*/*')] == [2**20]"
    target = upset(tmp_path, check, ["env", f"TMPDIR={scratch}", sys.executable])
    with Runner(target) as runner:
        for _ in range(2):
            assert runner.run(model, [{"t0": normal(1, 256)}]).failure is None
    assert list(scratch.iterdir()) == []


def test_a_machine_that_stays_away_loses_no_result(rtx, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(link, "PAUSES", (0, 0))
    down = tmp_path / "down"
    python = through_shell(f'[ -e "{down}" ] && echo No route to host >&2 && exit 255; exec "$@"')
    vanish = (
        f"count == 3 and (Path({str(down)!r}).touch(), os.kill(os.getppid(), 9), time.sleep(9))"
    )
    report = bisect_case("if_transpose_resize", target=upset(tmp_path, vanish, python))
    assert (report.verdict, report.stage, report.is_complete) == ("fails", "build", False)
    assert "lost its connection" in text(report) and "No route" not in text(report)
    assert "No route to host" in caplog.text


def test_another_release_behind_a_new_connection_ends_the_search(tmp_path):
    old, new = program("rtx-1.5"), program("rtx-1.6")
    python = through_shell(f'[ -e "{tmp_path}/tally" ] && exec "{new}" -B -i; exec "$@"', old)
    report = tb.bisect(chain(2), target=upset(tmp_path, "os.kill(os.getppid(), 9)", python))
    assert report.verdict == "inconclusive" and "found another TensorRT" in text(report)


@pytest.mark.parametrize("signal", ["SIGKILL", "SIGTERM"])
def test_a_link_that_fails_in_every_build_is_no_finding(rtx, tmp_path, signal):
    target = upset(tmp_path, f"os.kill(os.getppid(), signal.{signal}), time.sleep(9)")
    report = tb.bisect(chain(2), target=target)
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert "a lost connection" in text(report)


@pytest.mark.parametrize(
    ("python", "words"),
    [
        ("no-such-python", "Cannot run no-such-python: No such file"),
        (through_shell("echo Permission denied >&2; exit 255"), "255.*Permission denied"),
        (through_shell('exec "$@" </dev/null'), "pass its standard input on"),
        ("bash --norc", "ended with status 1"),
        ([sys.executable, "-S"], "No module named 'numpy'"),
    ],
)
def test_a_wrong_command_gets_its_own_message(python, words):
    with pytest.raises(tb.BisectError, match=words):
        tb.bisect(chain(1), target=tb.TensorRT(python=python))


@pytest.mark.parametrize("python", ["", [], 3, "'open"])
def test_what_is_no_command_is_refused(python):
    with pytest.raises(tb.BisectError, match="Give the path of a Python"):
        tb.TensorRT(python=python)


def test_what_cannot_go_there_is_refused():
    with pytest.raises(tb.BisectError, match="cannot be sent"):
        tb.TensorRT(python="python3", configure=print)
    with ThreadPoolExecutor() as executor, pytest.raises(tb.BisectError, match="Drop one"):
        tb.bisect(chain(1), target=tb.TensorRT(python="python3"), executor=executor)


def test_commands_as_people_type_them(tmp_path):
    (spaced := tmp_path / "my python").touch()
    assert as_command(str(spaced)) == as_command(spaced) == [str(spaced)]
    assert as_command("ssh -o 'A b' jetson python3") == ["ssh", "-o", "A b", "jetson", "python3"]
    assert as_command("conda run -n old python")[:3] == ["conda", "run", "--no-capture-output"]


def test_a_small_board_gets_fewer_workers_and_smaller_batches(rtx):
    with Runner(tb.TensorRT(python=sys.executable)) as runner:
        found = runner.capabilities
    assert found.memory_bytes > 2**28
    board = type(found)("a board", most_workers=4, memory_bytes=2**31)
    assert Workers().choose(board, 2**20) == 1
    (limit := MemoryLimit()).allow_for(2**25)
    assert limit.batches(dict.fromkeys("abc", 2**19)) == [["a", "b"], ["c"]]


def test_doctor_and_sweep_ask_that_python(capfd):
    python = program("rtx-1.6")
    main(["doctor", "--json", "--python", python])
    assert json.loads(capfd.readouterr().out)["found"]["tensorrt"] == "TensorRT-RTX 1.6.1.120"
    profile = {"x": np.array([(1, 8), (2, 8), (3, 8)])}
    swept = tb.sweep(chain(2, "n, 8"), profile, target=tb.TensorRT(python=python))
    assert swept.verdict in HEALTHY and "TensorRT-RTX 1.6" in text(swept)


@pytest.mark.gpu
@pytest.mark.parametrize("variables", [[], ["TRT_BISECT_BINDINGS=1"]])
def test_values_come_back(variables, tensorrt):
    """The variable takes TensorRT 8.5 down the path of the releases before it."""
    model = parse(
        "(float[n, 4] x, int64[2] s) => (float[a, b] y) { r = Relu(x) y = Reshape(r, s) }"
    )
    samples = [{"x": normal(n, 4), "s": np.array([4, n])} for n in (2, 6)]
    profiles = [{"x": [(n, 4)] * 3, "s": [(4, n)] * 3} for n in (2, 6)]
    options = {"tactic_sources": ["-CUDNN"]} if tensorrt.startswith("TensorRT 8") else {}
    target = tb.TensorRT(python=["env", *variables, sys.executable], **options)
    assert tb.bisect(model, samples, profile=profiles, target=target).verdict == "match"
