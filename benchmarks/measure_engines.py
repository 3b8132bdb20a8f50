"""Measures an engine in each mode: its captures, its tokens a second, and the planted bugs that are found.

Each mode has a server of its own. They start side by side, and then take turns to generate.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path


sys.path.insert(0, str(Path(__file__).parents[1] / "test" / "gpu"))
from engine_servers import save_model, Server, SGLang, VLLM


ENGINES = {"vllm": VLLM, "sglang": SGLang}
MODES = "0", "warn", "strict,warn"
PROMPT = [3, 4, 5]
TOKENS = 100
ROUNDS = 15
TIMED = {"ENGINE_PROBE_TIMES_CAPTURES": "1"}


class Validated(SGLang):
    """SGLang's validator with its default period, of one check in ten replays."""

    def __init__(self, folder: Path, model: str) -> None:
        package = importlib.util.find_spec("sglang")
        assert package and package.origin
        inject = Path(package.origin).parent / "test/cuda_graph_lifetime/inject"
        if not inject.is_dir():
            sys.exit(f"This SGLang has no validator at {inject.parent}.")
        variables = TIMED | {
            "SGLANG_GRAPH_LIFETIME_REPORT_DIR": str(folder),
            "SGLANG_GRAPH_LIFETIME_FAIL_FAST": "0",
        }
        super().__init__(folder, model, "0", paths=[inject], variables=variables)

    def found(self) -> list[str]:
        files = self.report.parent.glob("worker-*.json")
        return sorted({json.loads(it.read_text())["status"] for it in files})


def tokens_a_second(server: Server) -> float:
    start = time.perf_counter()
    server.generate([PROMPT], TOKENS)
    return TOKENS / (time.perf_counter() - start)


def compare(servers: dict[str, Server]) -> None:
    for server in servers.values():
        server.wait_for_the_start()
        server.generate([PROMPT])
    rounds = [[*map(tokens_a_second, servers.values())] for _ in range(ROUNDS)]
    for (name, server), rates in zip(servers.items(), zip(*rounds)):
        captures = server.call("capture_seconds")
        row = {
            "graphs": len(captures),
            "ms a capture": statistics.median(captures) * 1e3,
            "ms in all captures": sum(captures) * 1e3,
            "tokens a second": statistics.median(rates),
            "healthy": server.found(),
        }
        for bug in "replace_weight", "free_weight":
            server.call(bug)
            server.generate([PROMPT], 12)
            row[bug] = server.found()
        print(name, json.dumps(row), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument(
        "--validator", action="store_true", help="add SGLang's own validator"
    )
    options = parser.parse_args()
    if options.validator and options.engine != "sglang":
        parser.error("only SGLang has a validator")
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        model, servers = save_model(Path(name, "model"), 0), {}
        for mode in ("validator",) * options.validator + MODES:
            folder = Path(name, mode.replace(",", "-"))
            servers[mode] = (
                ENGINES[options.engine](folder, model, mode, variables=TIMED)
                if mode in MODES
                else Validated(folder, model)
            )
            stack.callback(servers[mode].stop)
        compare(servers)


if __name__ == "__main__":
    main()
