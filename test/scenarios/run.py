#!/usr/bin/env python3
"""Run liveness scenarios on a GPU, each in its own process, and print the score.

    run.py FILE...                      against whatever `import torch` gives
    run.py --strict FILE...             with TORCH_CUDA_GRAPH_LIVENESS=strict, `strict_*` included
    run.py --compare FILE...            `stale_*` and `fresh_*`, through `graph.check_against(step)`
    run.py --results FILE...            `differs_*` and `agrees_*`, through `graph.check_results(reference, results)`
    run.py --prove FILE...              with checking off: is each bug's result wrong, and each twin's right?
    run.py --upstream PATH FILE...      against upstream's torch/utils/_cuda_debug.py at PATH
    run.py --no-values FILE...          verdicts only, for a device that runs no kernel

A scenario is a top-level function that captures a graph and returns (graph, things to keep alive).
`dead_*` must raise "dead ... tensor" at replay, `ok_*` must replay with no error, and
`strict_*` must raise CUDAGraphInputError at replay under --strict.
`stale_*` must raise it from check_against; `fresh_*` must pass that, and then replay with the right result.
`differs_*` must raise it from check_results, which takes the place of the replay; `agrees_*` must pass that.
A scenario's `env` attribute holds the environment that it needs before CUDA starts.
"""

import argparse
import importlib.util
import json
import multiprocessing
import os
import re
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from upstream_peer import install_upstream_tracker


PREFIXES = {
    "default": ("dead_", "ok_"),
    "strict": ("dead_", "strict_", "ok_"),
    "compare": ("stale_", "fresh_"),
    "results": ("differs_", "agrees_"),
    "prove": ("strict_", "stale_", "differs_", "ok_", "fresh_", "agrees_"),
}
STARTING = threading.Lock()
SETTINGS = {
    "strict": {"TORCH_CUDA_GRAPH_LIVENESS": "strict"},
    "prove": {"TORCH_CUDA_GRAPH_LIVENESS": "off"},
}


def load(path):
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module


def is_wrong(kept):
    """None for a scenario that does not say what its result should be."""
    import torch

    if not isinstance(kept, dict) or "got" not in kept:
        return None
    got, want = (
        torch.as_tensor(value).detach().double().cpu()
        for value in (kept["got"](), kept["want"])
    )
    return not torch.allclose(got, want, atol=1e-3)


def outcome(name, scenario, args):
    import torch

    try:
        graph, kept = scenario()
    except Exception:
        return "broke", traceback.format_exc()
    try:
        if name.startswith(("stale_", "fresh_")) and args.mode != "prove":
            graph.check_against(kept["step"])
            if name.startswith("stale_"):
                return "passed", ""
        if args.mode == "results":
            graph.check_results(
                kept["reference"], kept["results"], ignore=kept.get("ignore", ())
            )
        else:
            graph.replay()
        torch.cuda.synchronize()
    except Exception as error:
        other_finding = (
            name.startswith(("strict_", "stale_", "differs_"))
            and type(error).__name__ == "CUDAGraphInputError"
        )
        return (
            "raised"
            if other_finding or re.search("dead.*tensor", str(error))
            else "faulted"
        ), str(error)
    return ("miscomputed" if args.values and is_wrong(kept) else "replayed"), ""


def run_here(path, name, args, results):
    if args.upstream:
        install_upstream_tracker(args.upstream)
    results.send(outcome(name, getattr(load(path), name), args))


def in_own_process(job, args):
    """A fork saves the import of torch. A scenario with an environment of its own needs a new interpreter."""
    path, name, env = job
    context = multiprocessing.get_context("spawn" if env else "forkserver")
    results, sender = context.Pipe(duplex=False)
    child = context.Process(target=run_here, args=(path, name, args, sender))
    with STARTING, mock.patch.dict(os.environ, env):
        child.start()
    sender.close()
    try:
        result = results.recv() if results.poll(150) else ("hung", "")
    except EOFError:
        result = "crashed", ""
    child.join(20)
    if child.exitcode is None:
        child.kill()
        return "hung", ""
    return ("crashed", f"signal {-child.exitcode}") if child.exitcode < 0 else result


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="+")
    parser.add_argument("--upstream", help="path of upstream's _cuda_debug.py")
    modes = parser.add_mutually_exclusive_group()
    for mode in PREFIXES.keys() - {"default"}:
        modes.add_argument(f"--{mode}", dest="mode", action="store_const", const=mode)
    parser.set_defaults(mode="default")
    parser.add_argument("--no-values", dest="values", action="store_false")
    parser.add_argument(
        "--match", default="", help="regular expression on scenario names"
    )
    parser.add_argument("--json", help="write every outcome and message here")
    args = parser.parse_args()

    os.environ.update(SETTINGS.get(args.mode, {}))
    multiprocessing.set_forkserver_preload(["torch"])
    jobs = [
        (path, name, getattr(scenario, "env", {}))
        for path in args.files
        for name, scenario in vars(load(path)).items()
        if name.startswith(PREFIXES[args.mode])
        and callable(scenario)
        and re.search(args.match, name)
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        outcomes = list(pool.map(lambda job: in_own_process(job, args), jobs))

    right = {"dead": 0, "ok": 0}
    total = {"dead": 0, "ok": 0}
    for (_, name, _), (what, message) in zip(jobs, outcomes):
        kind = "ok" if name.startswith(("ok_", "fresh_", "agrees_")) else "dead"
        total[kind] += 1
        if (
            what
            == {
                "dead": "miscomputed" if args.mode == "prove" else "raised",
                "ok": "replayed",
            }[kind]
        ):
            right[kind] += 1
        else:
            lines = message.strip().splitlines() or [""]
            print(
                f"WRONG {name}: {what} {lines[-1 if what in ('broke', 'crashed') else 0][:130]}"
            )
    if args.json:
        Path(args.json).write_text(
            json.dumps(
                {job[1]: result for job, result in zip(jobs, outcomes)}, indent=1
            )
        )
    verb = "miscomputed" if args.mode == "prove" else "caught"
    print(
        f"{verb} {right['dead']} of {total['dead']}, quiet on {right['ok']} of {total['ok']}"
    )
    return 0 if jobs and right == total else 1


if __name__ == "__main__":
    sys.exit(main())
