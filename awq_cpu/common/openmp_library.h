// Finds the OpenMP library that torch uses among those already in the process. Nothing is ever loaded.
#pragma once

namespace awq {

struct Library {
    void* handle;  // null if none was found
    const char* file;
};

using AnyFunction = void (*)();

Library find_openmp_library();

// Null if the library lacks it.
AnyFunction find_function(const Library& library, const char* name);

}  // namespace awq
