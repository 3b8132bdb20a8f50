#pragma once

#include <torch/csrc/utils/pybind.h>

// Reads the program's values, and keeps none of them alive. It needs the GIL.
namespace torch::cuda::liveness {

// The object's __dict__.
py::object attributesOf(py::handle object);

using Path = std::vector<py::object>;
// Follows attributes, keys and positions. The key None gives a list's length.
// Where the path ends early, the result is None.
py::object lookUp(py::handle object, const Path& path);

// What a graph can have kept of a value. Numbers and strings stay as they are,
// a module becomes a weak reference, a list a tuple, a CPU tensor with one
// element its number, a wrapper its id and attributes, and any other tensor the
// bytes of its address. In a dict, a key that is no string becomes its id. All
// else becomes Ellipsis.
py::object freeze(py::handle value, int depth = 0);
// Whether it would freeze to `then`. Modules are compared by identity.
bool isStill(py::handle value, py::handle then);

} // namespace torch::cuda::liveness
