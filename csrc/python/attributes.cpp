#include "python/attributes.h"

#include <algorithm>
#include <unordered_map>

namespace gpuops::python {
namespace {

namespace py = pybind11;

// Not isinstance, which is slow for abstract classes.
bool has_type(py::handle value, py::handle type) {
  return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
}

bool is_plain(py::handle value) {
  PyObject* object = value.ptr();
  return value.is_none() || PyBool_Check(object) || PyLong_CheckExact(object) ||
         PyFloat_CheckExact(object) || PyUnicode_CheckExact(object);
}

struct Walk {
  py::tuple holder_types;
  py::type leaf_type;
  py::set ignored;
  py::list description;
  py::list holders;
  py::list leaves;
  std::unordered_map<PyObject*, size_t> seen;

  // Anything that is not plain starts with its type, so different structures stay different.
  void visit(py::handle value) {
    if (is_plain(value)) {
      description.append(value);
      return;
    }
    description.append(py::type::handle_of(value));
    PyObject* object = value.ptr();
    if (has_type(value, leaf_type)) {
      leaves.append(value);
    } else if (PyMethod_Check(object)) {
      description.append(py::handle(PyMethod_Function(object)));
    } else if (PyDict_Check(object) || PyList_Check(object) || PyTuple_Check(object) ||
               PySet_Check(object) || is_holder(value)) {
      visit_contents(value);
    } else {
      // The address comes first, so that a comparison never asks the object itself.
      description.append(reinterpret_cast<uintptr_t>(object));
      description.append(value);
    }
  }

  bool is_holder(py::handle value) const {
    return std::any_of(holder_types.begin(), holder_types.end(),
                       [&](py::handle type) { return has_type(value, type); });
  }

  void visit_contents(py::handle value) {
    const bool holder = is_holder(value);
    if (!holder && py::len(value) == 0) {
      description.append(py::ellipsis());
      return;
    }
    const auto [entry, is_new] = seen.emplace(value.ptr(), seen.size());
    description.append(entry->second);
    if (!is_new) return;
    if (holder) {
      holders.append(value);
      for (const auto [name, item] : py::dict(value.attr("__dict__"))) {
        if (PySet_Contains(ignored.ptr(), name.ptr()) == 0) visit_entry(name, item);
      }
    } else if (PyDict_Check(value.ptr())) {
      // By its own order, which an OrderedDict may have changed.
      for (const py::handle key : value) visit_entry(key, value[key]);
    } else {
      for (const py::handle item : value) visit(item);
    }
    description.append(py::ellipsis());
  }

  void visit_entry(py::handle key, py::handle item) {
    visit(key);
    visit(item);
  }
};

}  // namespace

py::tuple flatten_attributes(py::handle root, const py::tuple& holder_types,
                             const py::type& leaf_type, const py::set& ignored) {
  Walk walk{holder_types, leaf_type, ignored, py::list(), py::list(), py::list()};
  walk.visit(root);
  return py::make_tuple(walk.description, walk.holders, walk.leaves);
}

}  // namespace gpuops::python
