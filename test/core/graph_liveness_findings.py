"""Made-up findings, for the tests that need neither a GPU nor the bindings."""

from torch.cuda.graph_liveness import (
    CoverageGap,
    ExternalInput,
    Finding,
    Frame,
    GraphInfo,
    Holder,
    Stacks,
    Use,
)


ADDRESS = 0x7F0000000000
KERNEL = "void at::native::elementwise_kernel<4, at::native::Add<float> >(int, at::native::Add<float>)"


def stacks(*frames, cpp=()):
    return Stacks(
        tuple(Frame(*frame) for frame in frames),
        tuple(Frame("/lib/libtorch_cuda.so", 0, f) for f in cpp),
    )


def use(**changes):
    where = stacks(("/app/model.py", 12, "forward"))
    return Use(
        ADDRESS,
        "aten::add",
        KERNEL,
        "kernel-parameter",
        "float32",
        (32, 32),
        where,
        True,
    )._replace(**changes)


def external_input(*uses, **changes):
    found = ExternalInput(
        ADDRESS, 4096, "cuda:0", "caching-allocator", False, "bias", uses or (use(),)
    )
    return found._replace(**changes)


def finding(*uses, **changes):
    freed, replayed = (
        stacks(("/app/reload.py", 7, "reload")),
        stacks(("/app/serve.py", 40, "step")),
    )
    made = Finding(
        "dead-input",
        "deleted",
        "was freed",
        "Keep it.",
        external_input(*uses),
        freed,
        Holder(),
        replayed,
        4242,
        None,
    )
    return made._replace(**changes)


def graph(number=3, label="", gaps=()):
    return GraphInfo(number, label, stacks(("/app/serve.py", 30, "capture")), gaps)


def gap(line=14, cause="host-node", what="what a host function reads"):
    return CoverageGap(cause, what, stacks(("/app/model.py", line, "forward")))


def changed_value(name, problem="was 0.5 and is 0.05", **changes):
    """A finding about no memory."""
    at = Use(0, "", "", "", "", (), graph().stacks, True)
    found = ExternalInput(0, 0, "", "none", True, name, (at,))
    made = finding(kind="changed-value", cause="changed", problem=problem)
    return made._replace(**{"input": found, "event": Stacks(), **changes})


def in_engine(file, line, function):
    """One line of the user's leads to that line of an installed library."""
    packages = "/env/lib/python3.12/site-packages"
    return stacks(
        ("/app/reload.py", 7, "reload"),
        (f"{packages}/engine/api.py", 5, "update"),
        (f"{packages}/engine/{file}", line, function),
        ("/usr/lib/python3.12/contextlib.py", 81, "inner"),
        (f"{packages}/torch/nn/modules/module.py", 1900, "__setattr__"),
    )
