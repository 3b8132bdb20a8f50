"""The kinds of finding that the guards on modules and optimizers give."""

from typing import NamedTuple


class Diagnosis(NamedTuple):
    kind: str
    cause: str
    hint: str


HYPERPARAMETER = Diagnosis(
    "changed-hyperparameter",
    "changed",
    "The graph keeps the number that was captured. Keep it in a CUDA tensor, as in "
    'lr=torch.tensor(lr, device="cuda"), and update that in place, as PyTorch\'s '
    "schedulers do. If the optimizer takes no tensor for it, capture the graph again.",
)
GROUPS = Diagnosis(
    HYPERPARAMETER.kind,
    "groups",
    "The graph steps only the groups of its capture. Capture it again.",
)
REPLACED_STATE = Diagnosis(
    "replaced-optimizer-state",
    "replaced",
    "The graph still uses the old tensor. Update it in place with copy_() or fill_(), "
    "load the optimizer's state before the capture, or capture the graph again.",
)
NEW_STATE = Diagnosis(
    "optimizer-state-born-in-capture",
    "no-warm-up",
    "Let the optimizer take one step before the capture.",
)
HOST_COUNTER = Diagnosis(
    "step-counted-on-host",
    "counted",
    "Use an optimizer that counts on the GPU, as most do with capturable=True.",
)
TRAINING_FLAG = Diagnosis(
    "changed-training-flag",
    "changed",
    "The graph keeps the mode of its capture. Call train() or eval() before the "
    "capture, and capture a graph for each mode. The change may also be meant.",
)
REPLACED_SUBMODULE = Diagnosis(
    "replaced-submodule",
    "replaced",
    "The graph still runs the old module. Load the new weights into it with "
    "load_state_dict(), or capture the graph again.",
)
SELECTED_SUBMODULE = Diagnosis(
    REPLACED_SUBMODULE.kind,
    "selected",
    "The graph still runs the module that was selected at the capture. Copy the other "
    "one's weights into it, or capture a graph for each.",
)
OLD_VALUE = "holds the old value of a parameter or buffer that now lives elsewhere"
REBOUND_PARAMETER = Diagnosis(
    "rebound-parameter",
    "rebound",
    "The graph still reads the old value. Update it in place with copy_(), load state "
    "without assign=True, or capture the graph again.",
)
REBOUND_ATTRIBUTE = Diagnosis(
    "rebound-attribute",
    "rebound",
    "The graph still reads the old tensor. Update it in place with copy_(), or capture "
    "the graph again.",
)
