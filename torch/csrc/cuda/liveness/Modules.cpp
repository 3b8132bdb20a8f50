#include <torch/csrc/cuda/liveness/Modules.h>

#include <algorithm>
#include <array>

namespace torch::cuda::liveness {
namespace {

PyTypeObject* module_class = nullptr;
PyTypeObject* optimizer_class = nullptr;

bool isInstance(PyObject* object, PyTypeObject* type) {
  return object != nullptr && type != nullptr &&
      PyObject_TypeCheck(object, type);
}

// Visits the dict that the module keeps under `name`. A ScriptModule has none.
template <typename Visit>
void forEachItem(py::handle module, py::handle name, const Visit& visit) {
  const auto entries = py::reinterpret_steal<py::object>(
      PyObject_GenericGetAttr(module.ptr(), name.ptr()));
  PyErr_Clear();
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  Py_ssize_t position = 0;
  while (entries && PyDict_Check(entries.ptr()) &&
         PyDict_Next(entries.ptr(), &position, &key, &value)) {
    visit(key, value);
  }
}

// The same, with each key as text.
template <typename Visit>
void forEachEntry(py::handle module, py::handle name, const Visit& visit) {
  forEachItem(module, name, [&](PyObject* key, PyObject* value) {
    if (const char* text = PyUnicode_AsUTF8(key)) {
      visit(key, text, value);
    } else {
      PyErr_Clear();
    }
  });
}

struct ChildFilter {
  py::handle ids;
  const py::tuple& containers;
  // The containers that are being searched, since one may hold itself.
  std::vector<PyObject*> open;

  template <typename Visit>
  void forEachMatch(PyObject* module, const Visit& visit) {
    static PyObject* const children = PyUnicode_InternFromString("_modules");
    open.push_back(module);
    forEachItem(module, children, [&](PyObject* key, PyObject* child) {
      if (matches(child)) {
        visit(key, child);
      }
    });
    open.pop_back();
  }

  bool matches(PyObject* child) {
    const py::int_ id(reinterpret_cast<uintptr_t>(child));
    bool found = PyDict_GetItem(ids.ptr(), id.ptr()) != nullptr;
    for (const py::handle type : containers) {
      if (!found && type.is(py::type::handle_of(child)) &&
          std::find(open.begin(), open.end(), child) == open.end()) {
        forEachMatch(child, [&](auto... /*unused*/) { found = true; });
      }
    }
    return found;
  }
};

} // namespace

void setOwnerClasses(py::handle module, py::handle optimizer) {
  module_class = reinterpret_cast<PyTypeObject*>(module.inc_ref().ptr());
  optimizer_class = reinterpret_cast<PyTypeObject*>(optimizer.inc_ref().ptr());
}

bool isModule(PyObject* object) {
  return isInstance(object, module_class);
}

bool isOptimizer(PyObject* object) {
  return isInstance(object, optimizer_class);
}

py::list findInstances(py::handle type, bool only_young) {
  auto* wanted = reinterpret_cast<PyTypeObject*>(type.ptr());
  py::list instances;
  const py::object get = py::module::import("gc").attr("get_objects");
  const py::list objects = only_young ? get(0) + get(1) : get();
  for (const py::handle object : objects) {
    if (PyType_IsSubtype(Py_TYPE(object.ptr()), wanted) != 0) {
      instances.append(object);
    }
  }
  return instances;
}

std::vector<Address> storagesOf(py::handle module) {
  std::vector<Address> storages;
  const auto add = [&](auto /*key*/, auto /*text*/, PyObject* value) {
    if (const Address address = dataAddress(value)) {
      const at::Tensor& tensor = THPVariable_Unpack(value);
      storages.push_back(address - tensor.storage_offset() * tensor.itemsize());
    }
  };
  static const std::array registries{
      PyUnicode_InternFromString("_parameters"),
      PyUnicode_InternFromString("_buffers"),
      PyUnicode_InternFromString("__dict__")};
  for (PyObject* registry : registries) {
    forEachEntry(module, registry, add);
  }
  return storages;
}

py::dict tensorAttributesOf(py::handle module) {
  py::dict tensors;
  static PyObject* const attributes = PyUnicode_InternFromString("__dict__");
  forEachEntry(module, attributes, [&](auto key, auto /*text*/, auto value) {
    if (isTensor(value)) {
      tensors[key] = py::handle(value);
    }
  });
  return tensors;
}

py::dict childrenAmong(
    py::handle module,
    const py::dict& ids,
    const py::tuple& containers) {
  py::dict found;
  ChildFilter{ids, containers, {}}.forEachMatch(
      module.ptr(),
      [&](py::handle key, py::handle child) { found[key] = child; });
  return found;
}

void ModuleWalker::visitOwn(py::handle module, const std::string& prefix) {
  for (const py::handle registry : {parameters_, buffers_}) {
    forEachEntry(module, registry, [&](auto key, auto text, auto value) {
      if (isTensor(value)) {
        visit_(
            {module,
             registry,
             key,
             registry.is(parameters_),
             THPVariable_Unpack(value),
             prefix + text});
      }
    });
  }
}

void ModuleWalker::walk(py::handle module, const std::string& prefix) {
  if (!visited_.insert(module.ptr()).second) {
    return;
  }
  visitOwn(module, prefix);
  forEachEntry(module, modules_, [&](auto /*key*/, auto text, auto value) {
    walk(value, prefix + text + ".");
  });
}

std::pair<py::dict, py::list> namesByAddress(py::handle module) {
  py::dict names;
  py::list wrappers;
  const auto add = [&](const at::Tensor& tensor, const std::string& name) {
    if (const Address address = dataAddress(tensor)) {
      PyDict_SetDefault(
          names.ptr(), py::int_(address).ptr(), py::str(name).ptr());
    } else if (tensor.unsafeGetTensorImpl()->is_python_dispatch()) {
      wrappers.append(py::make_tuple(tensor, name));
    }
  };
  ModuleWalker([&](const ModuleTensor& found) {
    const at::Tensor& tensor = found.tensor;
    add(tensor, found.path);
    if (found.is_parameter && tensor.requires_grad() && tensor.is_leaf()) {
      add(tensor.grad(), found.path + ".grad");
    }
  }).walk(module);
  return {names, wrappers};
}

} // namespace torch::cuda::liveness
