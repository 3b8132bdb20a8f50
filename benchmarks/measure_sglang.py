"""Sets the checker beside SGLang's own lifetime validator: tokens a second, and the planted bugs that each finds.

Each has a server of its own. They start side by side and then take turns, so the times of their starts mean little.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path


sys.path.insert(0, str(Path(__file__).parents[1] / "test" / "gpu"))
from engine_servers import save_model, SGLang


PROMPT = [3, 4, 5]
TOKENS = 40
ROUNDS = 5


class Validated(SGLang):
    """SGLang's validator with its default period, of one check in ten replays."""

    def __init__(self, folder: Path, model: str) -> None:
        package = importlib.util.find_spec("sglang")
        assert package and package.origin
        inject = Path(package.origin).parent / "test/cuda_graph_lifetime/inject"
        if not inject.is_dir():
            sys.exit(f"This SGLang has no validator at {inject.parent}.")
        variables = {
            "SGLANG_GRAPH_LIFETIME_REPORT_DIR": str(folder),
            "SGLANG_GRAPH_LIFETIME_FAIL_FAST": "0",
        }
        super().__init__(folder, model, "0", paths=[inject], variables=variables)

    def found(self) -> list[str]:
        files = self.report.parent.glob("worker-*.json")
        return sorted({json.loads(it.read_text())["status"] for it in files})


def tokens_a_second(server: SGLang) -> float:
    start = time.perf_counter()
    server.generate([PROMPT], TOKENS)
    return TOKENS / (time.perf_counter() - start)


def main(folder: Path, stack: contextlib.ExitStack) -> None:
    model = save_model(folder / "model", 0)
    servers: dict[str, SGLang] = {}
    for name in "validator", "0", "warn", "strict,warn":
        place = folder / name.replace(",", "-")
        own = name == "validator"
        servers[name] = Validated(place, model) if own else SGLang(place, model, name)
        stack.callback(servers[name].stop)
    for server in servers.values():
        server.wait_for_the_start()
        server.generate([PROMPT])
    rounds = [[*map(tokens_a_second, servers.values())] for _ in range(ROUNDS)]
    for (name, server), rates in zip(servers.items(), zip(*rounds)):
        row = {"tokens a second": statistics.median(rates), "healthy": server.found()}
        for bug in "replace_weight", "free_weight":
            server.call(bug)
            server.generate([PROMPT], 12)
            row[bug] = server.found()
        print(name, json.dumps(row), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        main(Path(name), stack)
