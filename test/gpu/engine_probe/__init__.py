"""What the tests and benchmarks run inside an engine's worker, through that engine's own extension points."""

import json
import os
import time
from pathlib import Path

import torch


WEIGHT = "model.layers.1.mlp.down_proj.weight"
_kept = []
_capture_seconds = []


def _time_captures(cls):
    begin, end = cls.capture_begin, cls.capture_end

    def timed_begin(*args, **options):
        _capture_seconds.append(-time.perf_counter())
        begin(*args, **options)

    def timed_end(graph):
        end(graph)
        _capture_seconds[-1] += time.perf_counter()

    cls.capture_begin, cls.capture_end = timed_begin, timed_end


if os.environ.get("ENGINE_PROBE_TIMES_CAPTURES"):
    _time_captures(torch.cuda.CUDAGraph)


def capture_seconds(model):
    return _capture_seconds


def counts(model):
    liveness = torch.cuda.graph_liveness
    liveness.check_all()  # Some graphs are never replayed.
    gaps = {
        f"{gap.cause}: {gap.what}"
        for graph in liveness.graphs()
        for gap in graph.coverage_gaps()
    }
    return liveness.stats()._asdict() | {"gaps": sorted(gaps)}


def free_weight(model):
    weight = model.get_parameter(WEIGHT)
    weight.data = weight.data.clone()


def replace_weight(model):
    """The graphs go on reading the old weight, which stays alive."""
    weight = model.get_parameter(WEIGHT.replace(".1.", ".0."))
    _kept.append(weight.data)
    weight.data = weight.data.clone()


def answer(model):
    """Runs the function that the mailbox names, if any, and leaves its result there."""
    mailbox = Path(os.environ["ENGINE_PROBE_MAILBOX"])
    if name := json.loads(mailbox.read_text()).get("call"):
        mailbox.write_text(json.dumps({"result": globals()[name](model)}))


class VLLMWorker:
    def answer_probe(self):
        answer(self.get_model())
