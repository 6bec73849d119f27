"""What goes wrong with the machine says nothing of the model, and is never kept."""

import errno
import os
import signal
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

import trt_bisect as tb
from tests import targets
from tests.models import chain, locate, node_names, normal, text


def full_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def full_disk_in_the_log():
    print("cannot write the kernel: No space left on device")
    targets.refuse()


TERMINATE, KILL = (partial(signal.raise_signal, x) for x in (signal.SIGTERM, signal.SIGKILL))


@dataclass
class Troubled:
    """Calls `trouble` in the calls whose numbers are in `calls`, counted over all workers."""

    tally: Path
    calls: range
    trouble: object
    base: object = targets.healthy

    def __call__(self, model, inputs, profile):
        with self.tally.open("ab") as file:
            is_due = file.tell() in self.calls
            file.write(b".")
        if is_due:
            self.trouble()
        return self.base(model, inputs, profile)


@pytest.mark.parametrize("trouble", [TERMINATE, KILL, full_disk, full_disk_in_the_log])
def test_a_healthy_model_matches_after_one_mishap(trouble, tmp_path):
    target = Troubled(tmp_path / "tally", range(1), trouble)
    assert tb.bisect(chain(), target=target).verdict == "match"


@pytest.mark.parametrize("call", [1, 3, 6])
def test_a_mishap_in_the_search_changes_nothing(call, tmp_path):
    fault = targets.fused("T1", "T2")
    report = locate(
        chain(), target=Troubled(tmp_path / "tally", range(call, call + 1), TERMINATE, fault)
    )
    assert (report.culprit.name, node_names(report)) == ("T2", ["T1", "T2"])
    assert "failed in 4 of 4 builds" in text(report)


@pytest.mark.parametrize(("trouble", "cause"), [(TERMINATE, "SIGTERM"), (full_disk, "a full disk")])
def test_lasting_trouble_is_inconclusive_and_is_not_cached(trouble, cause, tmp_path):
    options = {"target": Troubled(tmp_path / "tally", range(3), trouble), "cache": tmp_path / "c"}
    report = tb.bisect(chain(), **options)
    assert (report.verdict, report.findings) == ("inconclusive", []) and cause in text(report)
    assert tb.bisect(chain(), **options).verdict == "match"
    assert tb.bisect(chain(), **options).builds == 0  # So the cache was in use.


def test_lasting_trouble_in_a_sweep_or_the_reference_is_an_error(tmp_path):
    broken = Troubled(tmp_path / "tally", range(99), full_disk)
    with pytest.raises(tb.BisectError, match="a full disk"):
        tb.sweep(chain(), target=broken)
    with pytest.raises(tb.BisectError, match="a full disk"):
        tb.compare(chain(), normal(2, 8), outputs=normal(2, 8), reference=broken)
