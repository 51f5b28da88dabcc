#include "common/threads.h"

#include <atomic>

#include "common/openmp_library.h"

namespace awq {
namespace {

// The `ident_t` that LLVM's and Intel's entry points take.
struct SourceLocation {
    int32_t reserved_1 = 0;
    int32_t flags = 2;  // KMP_IDENT_KMPC: called from C
    int32_t reserved_2 = 0;
    int32_t reserved_3 = 0;
    const char* source = ";awq;run_tasks;0;0;;";
};

// What compilers turn `#pragma omp parallel num_threads(n)` into.
struct Runtime {
    using Microtask = void (*)(int32_t* global_id, int32_t* team_id, void* argument);

    void (*gomp_parallel)(void (*body)(void*), void* argument, unsigned threads, unsigned flags);
    int32_t (*kmpc_global_thread_num)(SourceLocation*);
    void (*kmpc_push_num_threads)(SourceLocation*, int32_t global_id, int32_t threads);
    void (*kmpc_fork_call)(SourceLocation*, int32_t argument_count, Microtask, ...);

    bool has_kmpc() const { return kmpc_global_thread_num && kmpc_push_num_threads && kmpc_fork_call; }
};

Runtime runtime;
std::atomic<const char*> runtime_file{nullptr};  // set last, once `runtime` is usable

template <class Function>
void resolve(const Library& library, const char* name, Function& function) {
    function = reinterpret_cast<Function>(find_function(library, name));
}

struct Job {
    int64_t count;
    TaskFunction function;
    const void* context;
    std::atomic<int64_t> next_task{0};
    std::atomic<int> next_worker{0};
};

void work(void* argument) {
    Job& job = *static_cast<Job*>(argument);
    const auto take_task = [&job] { return job.next_task.fetch_add(1, std::memory_order_relaxed); };
    int64_t task = take_task();
    if (task >= job.count) return;
    const int worker = job.next_worker.fetch_add(1, std::memory_order_relaxed);
    for (; task < job.count; task = take_task()) job.function(job.context, task, worker);
}

void work_as_microtask(int32_t*, int32_t*, void* argument) { work(argument); }

}  // namespace

const char* attach_openmp() {
    if (runtime_file) return runtime_file;
    const Library library = find_openmp_library();
    if (!library.handle) return nullptr;
    resolve(library, "GOMP_parallel", runtime.gomp_parallel);
    resolve(library, "__kmpc_global_thread_num", runtime.kmpc_global_thread_num);
    resolve(library, "__kmpc_push_num_threads", runtime.kmpc_push_num_threads);
    resolve(library, "__kmpc_fork_call", runtime.kmpc_fork_call);
    if (runtime.has_kmpc() || runtime.gomp_parallel) runtime_file = library.file;
    return runtime_file;
}

// The team is whole even when tasks are few: libgomp ends the threads that a smaller team leaves out, and torch's
// next op would have to start them again.
void run_tasks(int64_t count, int threads, TaskFunction function, const void* context) {
    Job job{count, function, context};
    if (count == 1 || threads == 1 || !runtime_file) {
        work(&job);
    } else if (runtime.has_kmpc()) {
        static SourceLocation location;
        runtime.kmpc_push_num_threads(&location, runtime.kmpc_global_thread_num(&location), threads);
        runtime.kmpc_fork_call(&location, 1, work_as_microtask, static_cast<void*>(&job));
    } else {
        runtime.gomp_parallel(work, &job, static_cast<unsigned>(threads), 0);
    }
}

}  // namespace awq
