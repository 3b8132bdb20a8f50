#pragma once

#include "Cuda12.h"

#include <c10/util/FunctionRef.h>

#include <string_view>
#include <unordered_set>

// What all entry points of the simulated device share.
namespace simulated_cuda {

// Ends the current call with this result.
struct Failure {
  CUresult result;
};

inline void require(bool condition, CUresult otherwise) {
  if (!condition) {
    throw Failure{otherwise};
  }
}

// For an entry point that is built on another.
inline void check(CUresult result) {
  require(result == CUDA_SUCCESS, result);
}

// Runs an entry point under the device's one lock, unless a test has asked for
// it to fail.
CUresult call(const char* name, c10::function_ref<void()> body);

// For the program's own callbacks, which may wait for its other threads.
void withoutLock(c10::function_ref<void()> action);

// If a test has asked for this kernel to fault, every later call fails.
void noteKernelRun(std::string_view name);

// Prints what is missing, and fails the current call.
[[noreturn]] void notModelled(const char* what);

// The result's text. After notModelled(), it names what was missing.
const char* describe(CUresult result);

// The simulated clock, in milliseconds. Calls and waits move it, and real time
// does not, so that a slow host cannot change what a program sees.
double& now();

template <typename Value, typename From>
void setIfAsked(Value* out, const From& value) {
  if (out != nullptr) {
    *out = value;
  }
}

// The base of an object whose address is its handle.
template <typename Object>
class Handle {
 public:
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;

  static Object& from(Object* handle) {
    require(all().count(handle) != 0, CUDA_ERROR_INVALID_HANDLE);
    return *handle;
  }

  static std::unordered_set<Object*>& all() {
    static auto& objects = *new std::unordered_set<Object*>();
    return objects;
  }

 private:
  friend Object;
  Handle() {
    all().insert(static_cast<Object*>(this));
  }
  ~Handle() {
    all().erase(static_cast<Object*>(this));
  }
};

} // namespace simulated_cuda
