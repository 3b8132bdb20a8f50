#pragma once

#include <torch/csrc/python_headers.h>

#include <c10/cuda/liveness/StackStore.h>
#include <c10/util/SmallVector.h>

#include <array>
#include <memory>

namespace torch::cuda::liveness {

// False once the interpreter has begun to exit.
bool canUsePython();

// Touches far less memory than py::gil_scoped_acquire, which a replay feels.
struct Gil {
  ~Gil() {
    PyGILState_Release(state);
  }
  const PyGILState_STATE state = PyGILState_Ensure();
};

// Leaks the object if it is too late for that.
template <typename Object>
void destroyWithGil(std::unique_ptr<Object> object) {
  if (Object* owned = object.release(); canUsePython()) {
    const Gil gil;
    delete owned;
  }
}

// A thread's own frames cannot change while it is in the walker, so that reads
// them without the GIL, and touches no reference count.
c10::cuda::liveness::PythonWalker* pythonWalker();

// Makes each walk note the first argument of its outermost frame of `code`.
void noteFirstArgumentOf(PyObject* code);

// Borrowed from the frames of a walk. Any may be null.
struct Callers {
  PyObject* module = nullptr;
  // The first arguments of the innermost functions with an optimizer's method's
  // name. They can be anything.
  std::array<PyObject*, 3> steppers{};
  // Of what findCallers() would give. 0 if that is nothing.
  size_t hash = 0;
};
// What this thread's last walk noted.
Callers takeCallers();

// The first argument of each of the thread's frames that may be a call of a
// module or an optimizer's step, innermost first. They can be anything.
c10::SmallVector<PyObject*, 16> findCallers();

// An argument that an inner function uses is kept in a cell. Needs the GIL.
inline PyObject* outOfCell(PyObject* argument) {
  return argument != nullptr && PyCell_Check(argument) ? PyCell_GET(argument)
                                                       : argument;
}

} // namespace torch::cuda::liveness
