// Gives the search for holders a tensor's `grad_fn`, while other threads may be changing it.
//
// An in-place operator replaces that pointer without the GIL, and torch's getter reads it several
// times. Read once, it is safe: the new node keeps the old one alive. Only `detach_` frees the
// node, so it is wrapped to keep it until the GIL is back.
#pragma once

#include "graphs.h"
#include "python.h"

namespace opscope::nodes {

inline PyTypeObject* g_tensor_type = nullptr;
inline PyCFunction g_detach_method = nullptr, g_detach_function = nullptr;

inline std::shared_ptr<void> hold_node(PyObject* object) {
  c10::TensorImpl* tensor = nullptr;
  if (object && PyObject_TypeCheck(object, g_tensor_type) && !parse_tensor(object, &tensor))
    PyErr_Clear();
  return tensor ? graphs::hold_node(tensor) : nullptr;
}

inline PyObject* detach_method(PyObject* self, PyObject* no_args) {
  auto node = hold_node(self);
  return g_detach_method(self, no_args);
}

inline PyObject* detach_function(PyObject* self, PyObject* args, PyObject* keywords) {
  PyObject* named = keywords ? PyDict_GetItemString(keywords, "input") : nullptr;
  auto node = hold_node(PyTuple_GET_SIZE(args) ? PyTuple_GET_ITEM(args, 0) : named);
  using Any = void (*)();
  return PyCFunctionWithKeywords(Any(g_detach_function))(self, args, keywords);
}

// Takes `TensorBase.detach_` and `torch.detach_`. Their Python objects stay the same.
inline PyObject* wrap_detach(PyObject*, PyObject* args) {
  PyMethodDescrObject* method;
  PyCFunctionObject* function;
  if (!PyArg_ParseTuple(args, "O!O!", &PyMethodDescr_Type, &method, &PyCFunction_Type, &function))
    return nullptr;
  using Any = void (*)();
  g_tensor_type = PyDescr_TYPE(method);
  if (!g_detach_method && method->d_method->ml_flags == METH_NOARGS)
    g_detach_method = std::exchange(method->d_method->ml_meth, detach_method);
  if (!g_detach_function && (function->m_ml->ml_flags & METH_KEYWORDS))
    g_detach_function = std::exchange(function->m_ml->ml_meth, PyCFunction(Any(detach_function)));
  Py_RETURN_NONE;
}

inline PyObject* node_of(PyObject*, PyObject* object) {
  c10::TensorImpl* tensor;
  if (!parse_tensor(object, &tensor)) return nullptr;
  return tensor ? graphs::node_of(tensor) : Py_NewRef(Py_None);
}

inline PyMethodDef g_methods[] = {
    {"wrap_detach", wrap_detach, METH_VARARGS},
    {"node_of", node_of, METH_O},
    {},
};

}  // namespace opscope::nodes
