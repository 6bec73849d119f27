"""Check each model in turn, and deliver the rulings."""

import argparse
import json
import os
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trt_bisect.command import output
from trt_bisect.command.gate import junit, places
from trt_bisect.command.gate.baseline import Baseline
from trt_bisect.command.gate.models import distinct_names, find_models
from trt_bisect.command.gate.own_flags import own_dimensions, with_own_flags
from trt_bisect.command.gate.rulings import EXIT_STATUS, Ruling, rule
from trt_bisect.errors import BisectError
from trt_bisect.report.report import Report
from trt_bisect.report.words import count
from trt_bisect.trials.kept import end_kept_workers, sharing_workers

FORMAT_VERSION = 1
# A job that tolerates an undecided model must still see any worse one.
_WORST_FIRST = (output.INTERRUPTED, output.BAD_INPUT, output.FAULT, output.UNDECIDED, 0)
_FOR_ONE_MODEL = {"loadEngine": "--loadEngine", "calib": "--calib", "original": "--original"}


def is_wanted(args: argparse.Namespace) -> bool:
    flags = (args.baseline, args.junit)
    is_given = args.build_only or args.update_baseline or flags != (None, None)
    return is_given or _has_several(args)


def run(args: argparse.Namespace, check: Callable[[argparse.Namespace], Report]) -> int:
    """Check every model that the command names with `check`, and give the exit status."""
    if "" in (args.baseline, args.junit, args.model, args.onnx):
        raise BisectError("A path is empty. Give the model, --baseline and --junit one each.")
    if args.update_baseline and not args.baseline:
        raise BisectError("--update-baseline needs the file to write. Give --baseline FILE too.")
    gate, each_model = _Gate(args, check), _for_each_model(args)
    places.check_files(args, each_model)
    rulings: list[Ruling] = []
    try:
        with sharing_workers():
            for own in each_model:
                gate.check(own, rulings.append)
    except KeyboardInterrupt:
        gate.is_interrupted = True
    for own in each_model[len(rulings) :]:
        rulings.append(Ruling(Path(own.model), "not run", "Ctrl-C came first."))
        gate.announce(rulings[-1])
    return gate.finish(rulings)


def _has_several(args: argparse.Namespace) -> bool:
    """Say whether each model gets only a line, as does a folder's even if it is alone there."""
    return bool(args.more_models) or os.path.isdir(args.model or args.onnx or "")  # noqa: PTH112


def _for_each_model(args: argparse.Namespace) -> list[argparse.Namespace]:
    """Make the arguments with which each model would be checked alone."""
    common: dict[str, Any] = vars(args) | {"onnx": None, "more_models": []}
    first = args.model or args.onnx
    if args.build_only or args.baseline or _has_several(args):
        # These steps take most of a search's time, and only serve what is saved.
        common["workaround"] &= bool(args.save_workaround)
        # Shrinking can move a culprit, and a baseline must serve with or without -o.
        for step in ("shrink_nodes", "shrink_tensors"):
            common[step] &= bool(args.output) and not args.baseline
    if not _has_several(args):
        return [argparse.Namespace(**common | {"model": first})]
    models = find_models([first, *args.more_models])
    for name, flag in _FOR_ONE_MODEL.items():
        if getattr(args, name) and len(models) > 1:
            raise BisectError(f"{flag} is for one model. Drop it, or check that model alone.")
    places.check_folders(args)
    shares = zip(
        models, distinct_names(models), own_dimensions(args.dimension, models), strict=True
    )
    return [
        argparse.Namespace(
            **common | places.own_places(args, name) | {"model": str(model), "dimension": dimension}
        )
        for model, name, dimension in shares
    ]


class _Gate:
    def __init__(self, args: argparse.Namespace, check: Callable[[argparse.Namespace], Report]):
        self._args, self._check, self._has_several = args, check, _has_several(args)
        self._baseline = None
        if args.baseline:
            self._baseline = Baseline(Path(args.baseline), may_be_new=args.update_baseline)
        self._is_whole = True
        """Whether all that was to be printed or saved has reached its place."""
        self.is_interrupted = False

    def check(self, own: argparse.Namespace, keep: Callable[[Ruling], None]) -> None:
        """Rule on one model, whatever goes wrong with it. Ctrl-C is raised once that is kept."""
        model, started, report = Path(own.model), time.monotonic(), None
        try:
            own = with_own_flags(own, tell=not self._has_several)
            report = self._check(own)
            ruling = self._rule(model, report)
        except (BisectError, PermissionError) as error:
            ruling = Ruling(model, "error", " ".join(str(error).split()))
        except Exception as error:
            ruling = _crashed(model, error)
        keep(ruling := replace(ruling, seconds=time.monotonic() - started))
        self.announce(ruling)
        if report:
            self._save(report, own)
            if report._is_interrupted:
                raise KeyboardInterrupt
            if any(not each.stops_build for each in report._standing.causes):
                end_kept_workers()  # A faulty kernel may have written anywhere in their memory.

    def announce(self, ruling: Ruling) -> None:
        as_json = self._args.json
        if self._has_several and not as_json:
            self._show(str(ruling))
        elif not self._has_several and ruling.status == "error":
            output.refuse(ruling.reason, as_json=as_json)
        else:
            if not self._has_several and ruling.report:
                data = ruling.report | {"gate": ruling.as_data()}
                self._show(json.dumps(data, indent=2) if as_json else ruling.details)
            output.tell(str(ruling))

    def finish(self, rulings: Sequence[Ruling]) -> int:
        """Print the totals, save the files that are about all models, and give the exit status."""
        args, statuses = self._args, {EXIT_STATUS[each.status] for each in rulings}
        if self._has_several:
            self._sum_up(rulings)
            statuses.add(output.INTERRUPTED if self.is_interrupted else 0)
        if args.update_baseline and self._baseline and self._baseline.has_changed:
            save = self._baseline.save
            self._is_whole &= output.save_one(
                "the baseline as", save, args.baseline, overwrite=True
            )
        if args.junit:
            save = partial(junit.save, rulings)
            what = "the results as"
            self._is_whole &= output.save_one(what, save, args.junit, overwrite=args.overwrite)
        statuses.add(0 if self._is_whole else output.BAD_INPUT)
        return min(statuses, key=_WORST_FIRST.index)

    def _rule(self, model: Path, report: Report) -> Ruling:
        found, args = report._standing, self._args
        is_decided = output.exit_status(report.verdict) != output.UNDECIDED or not found.causes
        if self._baseline and args.update_baseline and found.is_settled and is_decided:
            self._baseline.update(model, found, report.verdict)
        return rule(model, report, self._baseline, build_only=args.build_only)

    def _save(self, report: Report, own: argparse.Namespace) -> None:
        try:
            remark = (lambda _: None) if self._has_several else output.tell
            self._is_whole &= output.save(report, own, remark)
        except Exception as error:
            output.tell(str(_crashed(Path(own.model), error)))
            self._is_whole = False

    def _sum_up(self, rulings: Sequence[Ruling]) -> None:
        counts = Counter(each.status for each in rulings)
        totals = {status: counts[status] for status in EXIT_STATUS}
        if self._args.json:
            models = [each.as_data() | {"report": each.report} for each in rulings]
            data = {"format_version": FORMAT_VERSION, "counts": totals, "models": models}
            self._show(json.dumps(data, indent=2))
        else:
            said = ", ".join(f"{number} {status}" for status, number in totals.items() if number)
            self._show(f"{count(len(rulings), 'model')}: {said}.")
        if counts["failed"]:
            output.tell("For a model's whole report and a workaround, run trt-bisect on it alone.")

    def _show(self, text: str) -> None:
        self._is_whole &= output.deliver(text)


def _crashed(model: Path, error: Exception) -> Ruling:
    output.tell(details := traceback.format_exc())
    return Ruling(model, "error", f"trt-bisect itself failed, on {error!r}. Report it.", details)
