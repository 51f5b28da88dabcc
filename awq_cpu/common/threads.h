// Runs tasks on the OpenMP runtime that torch has loaded. None is linked: two pools of spinning threads ruin both.
#pragma once

#include <cstdint>

namespace awq {

// Looks for torch's runtime, unless it is known already, and returns its file, or null if there is none.
// Calls must not overlap.
const char* attach_openmp();

using TaskFunction = void (*)(const void* context, int64_t task, int worker);

// Runs tasks 0 to count - 1, each on whichever thread is free. A worker is one thread's number, which is below both
// `threads` and `count`. Until attach_openmp succeeds, the calling thread does it all.
void run_tasks(int64_t count, int threads, TaskFunction function, const void* context);

namespace {

template <class Body>
void parallel_for(int64_t count, int threads, const Body& body) {
    const TaskFunction call = [](const void* context, int64_t task, int worker) {
        (*static_cast<const Body*>(context))(task, worker);
    };
    run_tasks(count, threads, call, &body);
}

}  // namespace
}  // namespace awq
