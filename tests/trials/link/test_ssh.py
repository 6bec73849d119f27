"""Through a real sshd, which the test starts on the loopback address."""

import os
import pwd
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import trt_bisect as tb
from tests.models import bisect_case, node_names, text
from tests.pythons import left_running, program, upset


@pytest.fixture
def sshd(tmp_path):
    """The server's process, and the command that logs in to it."""
    server, client, keygen = (program("3.6", x) for x in ("sshd", "ssh", "ssh-keygen"))
    users = [each.pw_name for each in pwd.getpwall()]
    if os.getuid() == 0 and not ("sshd" in users and Path("/var/empty").is_dir()):
        pytest.skip("as root, sshd needs its own user and folder: see .ci/run")
    for key in ("host", "user"):
        subprocess.run([keygen, "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (tmp_path / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {tmp_path}/host\nPidFile none\nStrictModes no\n"
        f"AuthorizedKeysFile {tmp_path}/user.pub\nPasswordAuthentication no\n"
    )
    (tmp_path / "known").write_text(f"board {(tmp_path / 'host.pub').read_text()}")
    (tmp_path / "ssh_config").write_text(
        f"Host board\nHostName 127.0.0.1\nPort {port}\nIdentityFile {tmp_path}/user\n"
        f"IdentitiesOnly yes\nHostKeyAlias board\nUserKnownHostsFile {tmp_path}/known\n"
    )
    command = [client, "-F", str(tmp_path / "ssh_config"), "board"]
    with psutil.Popen([server, "-D", "-e", "-f", tmp_path / "sshd_config"]) as process:
        try:
            while subprocess.run([*command, "true"], capture_output=True).returncode:
                assert process.poll() is None and time.time() < process.create_time() + 20
            yield process, command
        finally:
            if process.poll() is None:
                process.kill()


def test_a_connection_killed_in_mid_build_changes_nothing(sshd, tmp_path):
    (server, ssh), scratch, tally = sshd, tmp_path / "scratch", tmp_path / "tally"
    scratch.mkdir()
    python = program("rtx-1.6")
    command = [*ssh, f"echo Welcome aboard; TMPDIR={scratch}", python]
    target = upset(tmp_path, "count == 1 and time.sleep(600)", command)
    with ThreadPoolExecutor() as threads:
        search = threads.submit(bisect_case, "axes_need_folding", target=target, workers=1)
        while not (search.done() or (tally.exists())):
            time.sleep(0.02)
        sessions = [x for x in server.children(recursive=True) if x.name().startswith("sshd")]
        for each in sessions:
            each.kill()
        report = search.result()
    assert sessions and "lost" not in text(report)
    direct = bisect_case("axes_need_folding", target=tb.TensorRT(python=python), workers=1)
    assert (report.verdict, report.stage, report.culprit) == ("fails", "parse", direct.culprit)
    assert node_names(report) == node_names(direct) and report.workaround
    assert (left_running(scratch), list(scratch.iterdir())) == ([], [])
