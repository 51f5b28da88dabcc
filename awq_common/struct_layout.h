// How both extensions report the structs that Python packs for them, so that a test can compare the two declarations.
#pragma once

#include <Python.h>

#include <initializer_list>
#include <type_traits>

namespace awq {

// The type's character in Python's `struct` module, or 'x' for a nested struct.
template <typename T>
constexpr char format_of() {
  if (std::is_pointer_v<T>) return 'P';
  if (std::is_class_v<T>) return 'x';
  if (std::is_same_v<T, bool>) return '?';
  if (std::is_floating_point_v<T>) return sizeof(T) == 8 ? 'd' : 'f';
  return sizeof(T) == 8 ? 'q' : sizeof(T) == 4 ? 'i' : '\0';
}

// Takes over the items' references. Null, with an exception set, if any of them is null.
inline PyObject* list_of(std::initializer_list<PyObject*> items) {
  PyObject* list = PyList_New(0);
  for (PyObject* item : items) {
    if (list && (!item || PyList_Append(list, item) != 0)) Py_CLEAR(list);
    Py_XDECREF(item);
  }
  return list;
}

template <typename Struct, typename T>
PyObject* field_layout(const char* name, const Struct& whole, const T& field) {
  const Py_ssize_t offset = reinterpret_cast<const char*>(&field) - reinterpret_cast<const char*>(&whole);
  return Py_BuildValue("(snC)", name, offset, int(format_of<T>()));
}

}  // namespace awq

// (name, size, [(field, offset, format), ...]), where `name` is that of the declaration in Python.
#define AWQ_STRUCT(name, Type, ...)                                                         \
  [] {                                                                                      \
    const Type whole = {};                                                                  \
    return Py_BuildValue("(snN)", name, Py_ssize_t(sizeof(whole)), list_of({__VA_ARGS__})); \
  }()
#define AWQ_FIELD(name) field_layout(#name, whole, whole.name)
