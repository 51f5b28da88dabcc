#include "common/openmp_library.h"

#if defined(_WIN32)
#include <windows.h>
#else
#include <dlfcn.h>
#endif
#if defined(__APPLE__)
#include <mach-o/dyld.h>

#include <cstring>
#endif

namespace awq {

#if defined(_WIN32)

// GetProcAddress doesn't search a module's dependencies, so the runtime goes by its name.
Library find_openmp_library() {
    static const char* const kFiles[] = {"libiomp5md.dll", "libomp.dll", "libomp140.x86_64.dll",
                                         "libomp140.aarch64.dll"};
    if (!GetModuleHandleA("torch_cpu.dll")) return {};
    for (const char* file : kFiles) {
        if (HMODULE module = GetModuleHandleA(file)) return {module, file};
    }
    return {};
}

AnyFunction find_function(const Library& library, const char* name) {
    return reinterpret_cast<AnyFunction>(GetProcAddress(static_cast<HMODULE>(library.handle), name));
}

#else

namespace {

void* open_if_loaded(const char* file) { return dlopen(file, RTLD_LAZY | RTLD_NOLOAD); }

// The definition that torch's own calls to `name` reach. A search from a handle takes in its dependencies, whatever
// name a wheel has given them.
#if defined(__APPLE__)
void* find_as_torch_does(const char* name) {
    for (uint32_t image = 0; image < _dyld_image_count(); ++image) {
        const char* file = _dyld_get_image_name(image);
        if (!file || !std::strstr(file, "/libtorch_cpu.dylib")) continue;
        if (void* torch = open_if_loaded(file)) return dlsym(torch, name);
    }
    return nullptr;
}
#else
void* find_as_torch_does(const char* name) {
    void* torch = open_if_loaded("libtorch_cpu.so");
    void* dependency = torch ? dlsym(torch, name) : nullptr;
    if (!dependency) return nullptr;
    void* global = dlsym(RTLD_DEFAULT, name);  // comes first in ELF: this is how LD_PRELOAD swaps the runtime
    return global ? global : dependency;
}
#endif

}  // namespace

Library find_openmp_library() {
    void* function = find_as_torch_does("omp_get_max_threads");
    Dl_info info;
    if (!function || !dladdr(function, &info)) return {};
    return {open_if_loaded(info.dli_fname), info.dli_fname};
}

AnyFunction find_function(const Library& library, const char* name) {
    return reinterpret_cast<AnyFunction>(dlsym(library.handle, name));
}

#endif

}  // namespace awq
