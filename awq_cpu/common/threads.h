// Runs tasks on the OpenMP runtime that torch has loaded. None is linked: two pools of spinning threads ruin both.
#pragma once

#include "common/compiler.h"
#include "kernels.h"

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

// Calls body(task, scratch), where the scratch is that many values of the thread's own.
template <class Value = float, class Body>
Status parallel_for(int64_t count, int threads, int64_t scratch_values, const Body& body) {
    scratch_values = round_up(scratch_values, kCacheLine / sizeof(Value));
    const Scratch<Value> scratch(lesser(threads, count) * scratch_values);
    if (!scratch) return Status::kOutOfMemory;
    Value* const values = scratch.data();
    parallel_for(count, threads, [&](int64_t task, int worker) { body(task, values + worker * scratch_values); });
    return Status::kOk;
}

// Calls body(row, scratch) for each row of `width` elements, in runs long enough to be worth a thread.
template <class Body>
Status for_each_row(int64_t rows, int64_t width, int threads, int64_t scratch_floats, const Body& body) {
    constexpr int64_t kRunElements = 1 << 15;
    const int64_t run = ceil_div(kRunElements, width);
    return parallel_for(ceil_div(rows, run), threads, scratch_floats, [&](int64_t task, float* scratch) {
        for (int64_t row = task * run, end = lesser(row + run, rows); row < end; ++row) body(row, scratch);
    });
}

}  // namespace
}  // namespace awq
