"""Tells from a compiled library whether its source had a certain line.

Three kinds of line leave a trace: one with a string, an internal assert, and the first line of a function.
"""

import re
from pathlib import PurePosixPath

from .errors import Conflict


# A string is known to end only where a comma or a bracket follows it.
_STRING = re.compile(r'"([^"\\]+)"([,)])?')
_ASSERT = re.compile(r"\s*TORCH_INTERNAL_ASSERT\(([^,]+)\);")
_FUNCTION = re.compile(r"\w[\w:<>&* ]* (?:(\w+)::)?(\w+)\((.*)\) \{")


def _symbols(path: str, scope: str | None, name: str, parameters: str) -> list[str]:
    """Parts of the mangled names that the function may have."""
    own, end = f"{len(name)}{name}", "" if parameters else "v"
    if scope:
        return [f"{len(scope)}{scope}{own}E{end}"]
    # A free function is global, or in the namespace that its folder is named after.
    folder = PurePosixPath(path).parent.name
    return [f"_Z{own}{end}", f"{len(folder)}{folder}{own}E{end}"]


def _traces(path: str, line: str) -> list[list[str]]:
    """What the line leaves in a library. Each trace is a list of alternatives."""
    if line.lstrip().startswith(("#", "//")) or "\\" in line:
        return []
    if asserted := _ASSERT.fullmatch(line):
        return [[f"{asserted[1]} INTERNAL ASSERT FAILED"]]
    if function := _FUNCTION.fullmatch(line):
        return [_symbols(path, function[1], function[2], function[3])]
    return [[text + "\0" * bool(ends)] for text, ends in _STRING.findall(line)]


def confirms(library: bytes, path: str, line: str) -> bool:
    """False if the line may leave no trace. Raises if it must, and the library has none."""
    traces = _traces(path, line)
    for forms in traces:
        if not any(form.encode() in library for form in forms):
            # A free function can be in an unnamed namespace, and so have no symbol.
            if (function := _FUNCTION.fullmatch(line)) and not function[1]:
                return False
            raise Conflict(f"the wheel's library has no trace of `{line.strip()}`")
    return bool(traces)
