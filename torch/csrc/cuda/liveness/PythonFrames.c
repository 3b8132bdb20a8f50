#define Py_BUILD_CORE_MODULE
#include <torch/csrc/cuda/liveness/PythonFrames.h>

#if PY_VERSION_HEX >= 0x03100000 || defined(Py_GIL_DISABLED)

// The frame layout of a newer Python is not known, and a free-threaded one lets
// only an attached thread read its frames. A free then has no Python stack.
int THPRawFrame_next(PyThreadState* thread, THPRawFrame* cursor) {
  return 0;
}

#elif PY_VERSION_HEX >= 0x030B0000

#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#else
#include <internal/pycore_frame.h>
#endif

static _PyInterpreterFrame* innermost(PyThreadState* thread) {
#if PY_VERSION_HEX >= 0x030D0000
  return thread->current_frame;
#else
  return thread->cframe != NULL ? thread->cframe->current_frame : NULL;
#endif
}

int THPRawFrame_next(PyThreadState* thread, THPRawFrame* cursor) {
  _PyInterpreterFrame* frame = cursor->frame != NULL
      ? ((_PyInterpreterFrame*)cursor->frame)->previous
      : innermost(thread);
  while (frame != NULL && _PyFrame_IsIncomplete(frame)) {
    frame = frame->previous;
  }
  if (frame == NULL) {
    return 0;
  }
  cursor->frame = frame;
#if PY_VERSION_HEX >= 0x030D0000
  cursor->code = _PyFrame_GetCode(frame);
#else
  cursor->code = frame->f_code;
#endif
  cursor->offset = _PyInterpreterFrame_LASTI(frame) * (int)sizeof(_Py_CODEUNIT);
  return 1;
}

#else

#include <frameobject.h>

int THPRawFrame_next(PyThreadState* thread, THPRawFrame* cursor) {
  PyFrameObject* frame = cursor->frame != NULL
      ? ((PyFrameObject*)cursor->frame)->f_back
      : thread->frame;
  if (frame == NULL) {
    return 0;
  }
  cursor->frame = frame;
  cursor->code = frame->f_code;
  cursor->offset = frame->f_lasti * 2;
  return 1;
}

#endif
