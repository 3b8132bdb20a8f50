"""A plugin under which vLLM can compare a replay of a piecewise graph with the code that it was captured from."""


def register() -> str:
    # A platform's module can be imported only once vLLM has chosen it.
    return f"{__name__}.platform.Platform"
