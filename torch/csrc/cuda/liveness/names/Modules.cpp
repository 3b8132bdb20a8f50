#include <torch/csrc/cuda/liveness/names/Modules.h>

#include <c10/util/flat_hash_map.h>

namespace torch::cuda::liveness {
namespace {

PyTypeObject* module_class = nullptr;
PyTypeObject* optimizer_class = nullptr;

bool isInstance(PyObject* object, PyTypeObject* type) {
  return object != nullptr && type != nullptr &&
      PyObject_TypeCheck(object, type);
}

// Visits the parameters, gradients, buffers and plain tensor attributes of a
// module and its submodules, each module once.
class TensorWalker {
 public:
  // The keys that lead from the first module to the tensor.
  using Path = c10::ArrayRef<py::handle>;
  using Visit = c10::function_ref<void(const at::Tensor&, Path, bool is_plain)>;

  explicit TensorWalker(Visit visit) : visit_(visit) {}

  void walk(py::handle module) {
    if (!isModule(module.ptr()) || !visited_.insert(module.ptr()).second) {
      return;
    }
    const Registries& in = Registries::get();
    for (const py::handle registry :
         {in.parameters, in.buffers, in.attributes, in.modules}) {
      forEachItem(module, registry, [&](py::handle key, py::handle value) {
        path_.push_back(key);
        if (registry.is(in.modules)) {
          walk(value);
        } else if (isTensor(value.ptr())) {
          visitTensor(
              THPVariable_Unpack(value.ptr()), registry.is(in.attributes));
        }
        path_.pop_back();
      });
    }
  }

 private:
  void visitTensor(const at::Tensor& tensor, bool is_plain) {
    static PyObject* const grad = PyUnicode_InternFromString("grad");
    visit_(tensor, path_, is_plain);
    if (tensor.requires_grad() && tensor.is_leaf() && tensor.grad().defined()) {
      path_.emplace_back(grad);
      visit_(tensor.grad(), path_, is_plain);
      path_.pop_back();
    }
  }

  Visit visit_;
  std::vector<py::handle> path_;
  ska::flat_hash_set<PyObject*> visited_;
};

bool isWrapper(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_python_dispatch();
}

void appendPath(TensorWalker::Path path, std::string& text) {
  for (const py::handle& key : path) {
    const char* part = PyUnicode_AsUTF8(key.ptr());
    if (part == nullptr) {
      PyErr_Clear();
    }
    text.append(&key == path.begin() ? "" : ".").append(part ? part : "?");
  }
}

// Null if it has none. It runs no __getattr__ of the module's.
py::object registryOf(py::handle module, py::handle registry) {
  auto mapping = py::reinterpret_steal<py::object>(
      PyObject_GenericGetAttr(module.ptr(), registry.ptr()));
  if (!mapping) {
    PyErr_Clear();
  }
  return mapping;
}

// Null if none of its registries has that key.
py::object memberOf(py::handle module, py::handle key) {
  const Registries& in = Registries::get();
  for (const py::handle registry :
       {in.modules, in.parameters, in.buffers, in.attributes}) {
    const py::object mapping = registryOf(module, registry);
    if (mapping && PySequence_Contains(mapping.ptr(), key.ptr()) == 1) {
      return mapping[key];
    }
    PyErr_Clear();
  }
  return {};
}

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

const Registries& Registries::get() {
  static const Registries registries{
      PyUnicode_InternFromString("_parameters"),
      PyUnicode_InternFromString("_buffers"),
      PyUnicode_InternFromString("_modules"),
      PyUnicode_InternFromString("__dict__")};
  return registries;
}

void forEachItem(py::handle mapping, VisitItem visit) {
  if (!mapping || mapping.is_none()) {
    return;
  }
#ifndef Py_GIL_DISABLED
  if (PyDict_Check(mapping.ptr())) {
    for (const auto& item : py::reinterpret_borrow<py::dict>(mapping)) {
      visit(
          py::reinterpret_borrow<py::object>(item.first),
          py::reinterpret_borrow<py::object>(item.second));
    }
    return;
  }
#endif
  // A ScriptModule's registries are no dicts. With no GIL, any dict can change.
  for (const py::handle item : py::list(mapping.attr("items")())) {
    visit(py::object(item[py::int_(0)]), py::object(item[py::int_(1)]));
  }
}

void forEachItem(py::handle module, py::handle registry, VisitItem visit) {
  forEachItem(registryOf(module, registry), visit);
}

std::pair<py::dict, py::list> namesByAddress(py::handle module) {
  py::dict names;
  py::dict plain_names;
  py::list wrappers;
  const auto add =
      [&](const at::Tensor& tensor, TensorWalker::Path path, bool is_plain) {
        std::string name;
        appendPath(path, name);
        if (const Address address = dataAddress(tensor)) {
          PyDict_SetDefault(
              (is_plain ? plain_names : names).ptr(),
              py::int_(address).ptr(),
              py::str(name).ptr());
        } else if (isWrapper(tensor)) {
          wrappers.append(py::make_tuple(tensor, name));
        }
      };
  TensorWalker(add).walk(module);
  // An attribute may be a view of a parameter, whose name is the better one.
  PyDict_Merge(names.ptr(), plain_names.ptr(), /*override=*/0);
  return {names, wrappers};
}

bool leadsTo(py::handle module, py::handle path, Address address) {
  auto member = py::reinterpret_borrow<py::object>(module);
  const auto keys = path.attr("split")(".").cast<py::list>();
  size_t depth = 0;
  while (depth < keys.size() && isModule(member.ptr())) {
    member = memberOf(member, keys[depth++]);
  }
  if (!isTensor(member.ptr())) {
    return false;
  }
  const at::Tensor& tensor = THPVariable_Unpack(member.ptr());
  if (isWrapper(tensor)) {
    return true;
  }
  if (depth == keys.size()) {
    return dataAddress(tensor) == address;
  }
  // Only the path of a gradient goes on beyond a tensor.
  return tensor.is_leaf() && tensor.grad().defined() &&
      dataAddress(tensor.grad()) == address;
}

} // namespace torch::cuda::liveness
