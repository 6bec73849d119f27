"""Bisect every case in a folder on the installed TensorRT, and print a Markdown table.

A case is a folder with model.onnx, inputs.npz and, for a dynamic model, a case.json whose
"profile" maps each input to its min, opt and max shapes.
"""

import argparse
import json
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import trt_bisect as tb
from trt_bisect.trials.counts import Counts


def profile_of(folder):
    description = folder / "case.json"
    return json.loads(description.read_text()).get("profile") if description.exists() else None


def run_case(folder, save, **options):
    profile = profile_of(folder)
    started = time.perf_counter()
    try:
        report = tb.bisect(folder / "model.onnx", folder / "inputs.npz", profile=profile, **options)
    except tb.BisectError as error:
        return (f"`{folder.name}`", f"error: {error}", *[""] * 8), None, Counts()
    seconds = time.perf_counter() - started
    verdict = report.verdict + (f" ({report.stage})" if report.stage else "")
    culprits = ", ".join(f"`{f.culprit.name}`" if f.culprit else "unsure" for f in report.findings)
    sizes = ", ".join(reproducer_size(f) for f in report.findings if f.reproducer)
    workaround, slowdown = remedy(report), report.workaround and report.workaround.slowdown
    row = (
        f"`{folder.name}`",
        verdict,
        culprits,
        "yes" if report.is_complete else "no",
        sizes,
        workaround,
        f"{slowdown:.2f}" if slowdown else "",
        len(str(report).splitlines()),
        report.builds,
        f"{seconds:.1f}",
    )
    if save:
        (save / f"{folder.name}.json").write_text(report.to_json())
        if report.reproducer:
            report.reproducer.save(save / folder.name)
    return row, json.loads(report.to_json())["target"], report._counts


def remedy(report):
    found = report.workaround or report.fallback
    if report.fallback:
        return f"a fallback in {len(found.parts)} parts, with a share of {found.share:.1%}"
    return found.description.split(". ")[0] if found else ""


def size(model):
    """Count a model's nodes, without its Constants."""
    return sum(node.op_type != "Constant" for node in model.graph.node)


def reproducer_size(finding):
    return f"{size(finding.reproducer.model)}{'' if finding.is_minimal else '*'}"


def show(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def show_head(columns):
    show(*columns)
    show(*["---"] * len(columns))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=["*"], help="glob patterns; default: all")
    parser.add_argument("--jobs", type=int, default=1, help="cases to run at once")
    parser.add_argument("--workers", type=int, help="builds at once, for each case")
    parser.add_argument("--timeout", type=float)
    parser.add_argument("--max-seconds", type=float, help="for each case")
    parser.add_argument("--no-shrink", action="store_true")
    parser.add_argument("--no-workaround", action="store_true")
    parser.add_argument("--save", type=Path, help="a new folder for reports and reproducers")
    parser.add_argument("--reference", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--fp16", action="store_true")
    parser.add_argument("--noTF32", action="store_true")
    parser.add_argument("--tacticSources")
    args = parser.parse_args()
    target = tb.TensorRT(
        fp16=args.fp16, tf32=False if args.noTF32 else None, tactic_sources=args.tacticSources
    )
    found = (sorted(args.folder.glob(f"{name}/model.onnx")) for name in args.names)
    folders = list(dict.fromkeys(path.parent for paths in found for path in paths))
    if not folders:
        parser.error(f"no such case in {args.folder}")
    if args.save:
        args.save.mkdir(parents=True)
    columns = "Case,Verdict,Culprit,Complete,Reproducer nodes,Workaround,Slowdown"
    show_head([*columns.split(","), "Report lines", "Builds", "Seconds"])
    targets, total = set(), Counts()
    steps = dict.fromkeys(("shrink_nodes", "shrink_tensors"), not args.no_shrink)
    steps["workaround"] = not args.no_workaround
    limits = {"timeout": args.timeout, "max_seconds": args.max_seconds, "cache": None}
    limits["workers"] = args.workers
    sides = {"target": target, "reference": tb.OnnxRuntime(args.reference)}
    run = partial(run_case, save=args.save, **sides, **limits, **steps)
    with ProcessPoolExecutor(args.jobs) as pool:
        for row, description, counts in pool.map(run, folders):
            show(*row)
            targets.add(description)
            total.builds.update(counts.builds)
            total.gains.update(counts.gains)
    print(f"\n{', '.join(targets - {None})}; {args.jobs} at once. *: not known to be minimal.")
    print("\n| Reduction pass | Builds | Gains |\n|---|---|---|")
    for name, builds in total.builds.items():
        print(f"| `{name}` | {builds} | {total.gains[name]} |")


if __name__ == "__main__":
    main()
