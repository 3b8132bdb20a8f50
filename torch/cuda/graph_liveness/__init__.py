r"""Checks that the memory which a CUDA graph uses is still alive at each replay.

Turn it on for one graph with ``check_input_liveness=True``, or for a whole program with
:func:`set_mode` or the ``TORCH_CUDA_GRAPH_LIVENESS`` environment variable.
"""

from . import _layers
from ._errors import CUDAGraphInputError, CUDAGraphInputWarning
from ._findings import (
    CoverageGap,
    ExternalInput,
    Finding,
    Frame,
    GraphInfo,
    Holder,
    Stacks,
    Use,
)
from ._graphs import check_all, graph_info, ignore, set_label
from ._mode import get_mode, set_mode
from ._table import ExternalInputs
from ._version import __version__ as __version__


__all__ = [
    "CUDAGraphInputError",
    "CUDAGraphInputWarning",
    "CoverageGap",
    "ExternalInput",
    "ExternalInputs",
    "Finding",
    "Frame",
    "GraphInfo",
    "Holder",
    "Stacks",
    "Use",
    "check_all",
    "get_mode",
    "graph_info",
    "ignore",
    "set_label",
    "set_mode",
]

for _layer in _layers.load(__path__):
    __all__ += _layer.__all__
    globals().update({_name: getattr(_layer, _name) for _name in _layer.__all__})

# Pickles name this path, which a patched torch and the add-on share.
for _name in __all__:
    globals()[_name].__module__ = "torch.cuda.graph_liveness"
