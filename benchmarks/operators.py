"""Bisect ONNX's own operator tests on the installed TensorRT, and hold the verdicts to them.

Each test's expected values and tolerance say whether TensorRT differs. The search sees neither.
A test that fails is tried again with its later inputs as weights.
"""

import argparse
import fnmatch
import sys
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial

import numpy as np

import trt_bisect as tb
from benchmarks.false_alarms import KeptWorkers
from benchmarks.operator_tests import operator_tests
from trt_bisect.judge.difference import distance, relative_gap
from trt_bisect.loading.case import load_case
from trt_bisect.trials.runner import Runner

TIMEOUT = 30
AGREES, DIFFERS = "gives the expected values", "differs"
ALARMS = ("wrong", "overflow", "undefined", "rounding")
MOST_NAMED = 30


class Refused(Exception):
    """Holds the stage."""


class Target(Runner):
    """Can end a search whose first build fails. Such a search takes many new workers."""

    stops_at_failure = False

    def run(self, *arguments, **options):
        stops, self.stops_at_failure = self.stops_at_failure, False
        if (outcome := super().run(*arguments, **options)).failure and stops:
            raise Refused(outcome.failure.stage)
        return outcome


@cache
def workers():
    kept = KeptWorkers(ExitStack(), Target)  # They end with this process.
    kept.target.timeout = TIMEOUT
    return kept


def locate(test, searches_failures):
    workers().target.stops_at_failure = not searches_failures
    return workers().locate(load_case(test.model, test.inputs or None))


def run_test(test, searches_failures):
    """Its name, what TensorRT does, the verdict, and the largest relative error."""
    try:
        try:
            report = locate(test, searches_failures and len(test.inputs) < 2)
        except Refused as stage:
            if len(test.inputs) < 2 or (str(stage) == "timeout" and not searches_failures):
                raise
            report = locate(test := test.with_weights(), searches_failures)
    except Refused as stage:
        return test.name, f"fails ({stage})", "not searched", 0.0
    except tb.BisectError as error:
        return test.name, "not tried", str(error).split(". ")[-1], 0.0
    if report.verdict == "fails":
        return test.name, f"fails ({report.stage})", "fails", 0.0
    actual = {name: report._tensors._outputs.get(name) for name in test.expected}
    if any(array is None for array in actual.values()):
        return test.name, "gives no values", report.verdict, 0.0
    error = max(relative_gap(test.expected[name], array) for name, array in actual.items())
    agrees = all(is_close(test, test.expected[name], array) for name, array in actual.items())
    return test.name, AGREES if agrees else DIFFERS, report.verdict, error


def is_close(test, expected, actual):
    if expected.shape != actual.shape:
        return False
    size = np.nan_to_num(distance(expected, np.zeros_like(expected)), posinf=0)
    return (distance(expected, actual) <= test.atol + test.rtol * size).all()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="glob patterns; default: all")
    parser.add_argument("--jobs", type=int, default=1, help="tests to run at once")
    parser.add_argument("--failures", action="store_true", help="search those that fail too")
    args = parser.parse_args()
    tests, others = operator_tests()
    tests = [x for x in tests if any(fnmatch.fnmatch(x.name, each) for each in args.names)]
    groups = defaultdict(dict)
    with ProcessPoolExecutor(args.jobs) as pool:
        run = partial(run_test, searches_failures=args.failures)
        for name, what, verdict, error in pool.map(run, tests):
            groups[what, verdict][name] = error
            print(name, what, verdict, f"{error:.2g}", sep="; ", file=sys.stderr, flush=True)
    print(f"{len(tests)} tests, and {others} more with inputs or outputs that are no tensors.\n")
    print("| TensorRT | Verdict | Tests | Which, with the relative error |\n|---|---|---|---|")
    for (what, verdict), errors in sorted(groups.items()):
        largest = Counter(errors).most_common(MOST_NAMED if len(errors) <= MOST_NAMED else 3)
        named = ", ".join(f"`{name}`" + (f" {x:.2g}" if x else "") for name, x in largest)
        print(f"| {what} | {verdict} | {len(errors)} | {named} |")
    alarms = sum(len(groups[AGREES, verdict]) for verdict in ALARMS)
    print(f"\n{alarms} false alarms.")
    return alarms


if __name__ == "__main__":
    raise SystemExit(main())
