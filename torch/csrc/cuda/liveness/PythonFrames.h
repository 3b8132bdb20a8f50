#pragma once

#include <Python.h>

#ifdef __cplusplus
extern "C" {
#endif

// NOLINTNEXTLINE(modernize-use-using)
typedef struct {
  void* frame;
  PyCodeObject* code;
  // In bytes, as PyCode_Addr2Line takes it.
  int offset;
} THPRawFrame;

// Steps to the next frame outwards, from a zeroed cursor to the innermost one.
// Returns 0 at the end. It is C because CPython's internal headers are.
int THPRawFrame_next(PyThreadState* thread, THPRawFrame* cursor);

#ifdef __cplusplus
}
#endif
