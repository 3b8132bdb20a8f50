"""What test_servers.py runs inside an engine's worker, through that engine's own extension points."""

import json
import os
from pathlib import Path

import torch


WEIGHT = "model.layers.1.mlp.down_proj.weight"
_kept = []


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
