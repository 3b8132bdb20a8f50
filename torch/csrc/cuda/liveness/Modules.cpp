#include <torch/csrc/cuda/liveness/Modules.h>

#include <c10/cuda/liveness/Recording.h>
#include <torch/csrc/cuda/liveness/PythonStack.h>
#include <torch/csrc/cuda/liveness/PythonTensor.h>
#include <torch/csrc/cuda/liveness/SlotWatcher.h>

#include <unordered_set>

namespace torch::cuda::liveness {
namespace {

// The dict that the module keeps under `name`. Null for a ScriptModule's.
py::object registry(py::handle module, py::handle name) {
  auto found = py::reinterpret_steal<py::object>(
      PyObject_GenericGetAttr(module.ptr(), name.ptr()));
  if (!found) {
    PyErr_Clear();
  }
  return found && PyDict_Check(found.ptr()) ? found : py::object();
}

class NameCollector {
 public:
  void visit(py::handle module, const std::string& prefix) {
    if (!visited_.insert(module.ptr()).second) {
      return;
    }
    forEach(module, parameters_, [&](const char* key, PyObject* value) {
      if (isTensor(value)) {
        const at::Tensor& tensor = THPVariable_Unpack(value);
        add(tensor, prefix + key);
        if (tensor.requires_grad() && tensor.is_leaf()) {
          add(tensor.grad(), prefix + key + ".grad");
        }
      }
    });
    forEach(module, buffers_, [&](const char* key, PyObject* value) {
      if (isTensor(value)) {
        add(THPVariable_Unpack(value), prefix + key);
      }
    });
    forEach(module, modules_, [&](const char* key, PyObject* value) {
      visit(value, prefix + key + ".");
    });
  }

  py::dict names;

 private:
  template <typename Visit>
  void forEach(py::handle module, py::handle name, const Visit& visit) {
    const py::object entries = registry(module, name);
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    Py_ssize_t position = 0;
    while (entries && PyDict_Next(entries.ptr(), &position, &key, &value)) {
      if (const char* text = PyUnicode_AsUTF8(key)) {
        visit(text, value);
      } else {
        PyErr_Clear();
      }
    }
  }

  void add(const at::Tensor& tensor, const std::string& name) {
    if (const Address address = dataAddress(tensor)) {
      PyDict_SetDefault(
          names.ptr(), py::int_(address).ptr(), py::str(name).ptr());
    }
  }

  std::unordered_set<PyObject*> visited_;
  const py::str parameters_{"_parameters"};
  const py::str buffers_{"_buffers"};
  const py::str modules_{"_modules"};
};

// Weak references, by id, to the outermost modules whose calls used an input.
// Guarded by the GIL.
py::dict& calledModules() {
  static auto& modules = *new py::dict();
  return modules;
}

std::atomic<PyObject*> last_called{nullptr};

// It takes the GIL once for each such module, and not for each op.
void noteCalledModule() {
  PyObject* module = notedFirstArgument();
  if (module != nullptr && last_called.exchange(module) != module) {
    const py::gil_scoped_acquire gil;
    const py::error_scope pending_error;
    calledModules()[py::int_(reinterpret_cast<Address>(module))] =
        py::weakref(py::handle(module));
  }
}

} // namespace

py::list findInstances(py::handle type) {
  auto* wanted = reinterpret_cast<PyTypeObject*>(type.ptr());
  py::list instances;
  const py::list objects = py::module::import("gc").attr("get_objects")();
  for (const py::handle object : objects) {
    if (PyType_IsSubtype(Py_TYPE(object.ptr()), wanted) != 0) {
      instances.append(object);
    }
  }
  return instances;
}

void initModuleBindings(py::module& module) {
  module.def("find_instances", [](const py::type& type) {
    return findInstances(type);
  });
  module.def("note_modules_called_through", [](py::handle code) {
    noteFirstArgumentOf(code.ptr());
    c10::cuda::liveness::setUseListener(noteCalledModule);
  });
  module.def("take_called_modules", [] {
    last_called = nullptr;
    return py::list(
        std::exchange(calledModules(), py::dict()).attr("values")());
  });
  module.def("names_by_address", [](py::handle root) {
    NameCollector collector;
    collector.visit(root, "");
    return collector.names;
  });
  module.def("data_address", [](py::handle tensor) {
    return isTensor(tensor.ptr())
        ? dataAddress(THPVariable_Unpack(tensor.ptr()))
        : 0;
  });
  py::class_<SlotWatcher>(module, "SlotWatcher", py::module_local())
      .def(py::init<>())
      .def("add", &SlotWatcher::add)
      .def("moved", &SlotWatcher::moved);
}

} // namespace torch::cuda::liveness
