# Owner(s): ["module: cuda graphs"]

"""Checks every graph of an unmodified server. Each mode has a server of its own, and they start side by side."""

import contextlib
import tempfile
from pathlib import Path

from engine_servers import save_model, SGLang, VLLM
from graph_liveness_utils import needs, needs_cuda, needs_values

from torch.testing._internal.common_utils import run_tests, TestCase


# A batch can round differently with its neighbours, which timing chooses. So tokens are compared one request at a time.
PROMPTS = [[*range(3, 3 + length)] for length in (3, 7, 16, 40)]
BATCH = [[*range(3, 3 + length)] for length in range(1, 49)]
MODES = "0", "1", "strict,warn", "step"


class ServerCases:
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        scratch = tempfile.TemporaryDirectory()
        cls.addClassCleanup(scratch.cleanup)
        folder = Path(scratch.name)
        first, second = (save_model(folder / f"model{it}", it) for it in (0, 1))
        servers = {}
        for mode in MODES:
            servers[mode] = cls.engine(folder / mode.replace(",", "-"), first, mode)
            cls.addClassCleanup(servers[mode].stop)
        cls.tokens, cls.counts, cls.logs, cls.found = {}, {}, {}, {}
        cls.lengths = []
        for mode, server in servers.items():
            server.wait_for_the_start()
            cls.tokens[mode] = []
            for model in second, first, None:
                cls.tokens[mode].append([server.generate([it]) for it in PROMPTS])
                cls.lengths.append([*map(len, server.generate(BATCH))])
                if model:
                    server.update_weights(model)
            cls.counts[mode] = server.call("counts")
            cls.logs[mode] = server.log.read_text()
            cls.found[mode] = server.found()
            print(mode, cls.counts[mode], cls.tokens[mode])
        cls.servers = servers

    def test_the_tokens_are_those_of_an_unchecked_server(self):
        first, second, first_again = self.tokens["0"]
        self.assertNotEqual(second, first)
        self.assertEqual(first_again, first)
        self.assertEqual(self.counts["0"]["checked"], 0)
        for mode in MODES[1:]:
            self.assertEqual(self.tokens[mode], self.tokens["0"], mode)

    def test_each_request_of_a_batch_is_served(self):
        self.assertEqual(self.lengths, [[8] * len(BATCH)] * 3 * len(MODES))

    def test_no_finding(self):
        for mode in MODES[1:]:
            counts = self.counts[mode]
            self.assertGreater(counts["checked"], 0, mode)
            self.assertEqual((counts["unchecked"], counts["findings"]), (0, {}), mode)
            self.assertEqual(self.found[mode], [], mode)
            self.assertNotIn("CUDA graph replay detected", self.logs[mode])

    def test_no_unexplained_gap(self):
        for mode, counts in self.counts.items():
            causes = [it.partition(":")[0] for it in counts["gaps"]]
            self.assertEqual(causes, self.gaps.get(mode, []), str(counts["gaps"]))

    def test_the_log_shows_that_it_is_checked(self):
        for mode, log in self.logs.items():
            self.assertEqual("checks its CUDA graphs, in mode" in log, mode != "0")

    def test_a_freed_weight(self):
        server = self.servers["1"]
        server.call("free_weight")
        # The error ends the worker, and a server has several ways to fail a request.
        with contextlib.suppress(Exception):
            server.generate(PROMPTS)
        self.assertEqual(server.found(), ["dead-input"])
        used, _, freed = server.log.read_text().partition("Deletion Traceback")
        self.assertRegex(used, r"\[dead-input\] .*mlp\.down_proj\.weight")
        engine = self.engine.__name__.lower()
        self.assertRegex(used, rf"Creation Traceback.*\n(.*\n){{0,4}}.*/{engine}/")
        self.assertIn("weight.data = weight.data.clone()", freed)

    def test_a_replaced_weight(self):
        server = self.servers["strict,warn"]
        server.call("replace_weight")
        server.generate(PROMPTS)
        self.assertEqual(server.found(), ["rebound-parameter"])


@needs_cuda
@needs_values
@needs("vllm")
class TestVLLM(ServerCases, TestCase):
    engine = VLLM
    gaps = {}


@needs_cuda
@needs_values
@needs("sglang")
class TestSGLang(ServerCases, TestCase):
    engine = SGLang
    # Its own kernels may start early, and only their code says if they wait.
    gaps = {"strict,warn": ["programmatic-launch"]}


if __name__ == "__main__":
    run_tests()
