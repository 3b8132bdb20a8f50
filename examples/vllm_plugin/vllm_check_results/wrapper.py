from typing import Any

from vllm.compilation.cuda_graph import CUDAGraphWrapper
from vllm.forward_context import get_forward_context, is_forward_context_available

import torch


def is_blank(node: Any) -> bool:
    """A piece also returns the buffer that attention is to fill. It holds no value yet."""
    if node.target == "view":
        return is_blank(node.args[0])
    return node.target is torch.empty


class ComparingWrapper(CUDAGraphWrapper):
    # A comparison takes seconds in an engine, so turn it on for the request that goes wrong.
    is_on = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        entry = None
        if self.is_on and is_forward_context_available():
            step = get_forward_context()
            if step.cudagraph_runtime_mode == self.runtime_mode:
                entry = self.concrete_cudagraph_entries.get(step.batch_descriptor)
        if entry is None or entry.cudagraph is None:
            return super().__call__(*args, **kwargs)
        outputs = self.runnable.graph.graph.output_node().args[0]

        def written(results: Any) -> Any:
            if not isinstance(outputs, (tuple, list)):
                return results
            pairs = zip(results, outputs, strict=True)
            return [it for it, node in pairs if not is_blank(node)]

        # In place of entry.cudagraph.replay().
        entry.cudagraph.check_results(
            lambda: written(self.runnable(*args, **kwargs)), written(entry.output)
        )
        return entry.output
