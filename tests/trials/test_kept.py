"""Searches that follow each other share their workers."""

import os
from dataclasses import dataclass

import numpy as np
import pytest

from tests import targets
from tests.models import chain, normal
from trt_bisect.trials.kept import end_kept_workers, sharing_workers
from trt_bisect.trials.runner import Runner


@dataclass(frozen=True)
class TellsItsProcess(targets.Compiled):
    def _build(self, job, enter):
        return lambda sample, timed: {"pid": np.array(os.getpid())}


def process_of(setting=None):
    with Runner(TellsItsProcess(setting)) as runner:
        outcome = runner.run(chain(1), [{"x": normal(2, 8)}])
    assert runner.builds == 1
    return int(outcome.first["pid"])


def assert_ended(pid):
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_worker_serves_the_next_search_and_ends_with_the_block():
    with sharing_workers():
        first = process_of()
        assert process_of() == first
    assert_ended(first)
    assert_ended(process_of())


def test_other_settings_get_another_worker_and_the_first_is_ended():
    with sharing_workers():
        first, second = process_of(), process_of("other")
        assert_ended(first)
        end_kept_workers()
        assert_ended(second)
        assert process_of("other") not in (first, second)
