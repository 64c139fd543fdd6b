// Work on PyTorch's threads.
//
// Results must not depend on which thread runs a task, nor on how the work was cut into tasks.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>

#include "core/portable.h"

namespace regionops {

// Hands out each task to one thread. A thread starts on its own share, the one that an ATen operator would
// give it, and which is therefore likely to be in its caches. Then it helps with the others.
class TaskQueue {
 public:
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  TaskQueue(std::span<Share> shares, size_t own) : shares_(shares), current_(own), left_(shares.size()) {}

  bool pop(int64_t& task);

 private:
  std::span<Share> shares_;
  size_t current_, left_;
};

// How many threads are worth waking for about `work` elements read and written.
int64_t threads_for(int64_t work);

// How many tasks keep that many threads evenly busy.
inline int64_t tasks_for(int64_t threads) { return threads == 1 ? 1 : 4 * threads; }

void run_workers(int64_t tasks, int64_t threads, void (*worker)(const void*, TaskQueue&),
                 const void* context);

// Calls `worker(TaskQueue&)` once on each thread, so that it can keep scratch memory from task to task.
// If tasks throw, one of the exceptions reaches the caller.
template <class Worker>
void parallel_workers(int64_t tasks, int64_t threads, const Worker& worker) {
  run_workers(
      tasks, threads,
      [](const void* context, TaskQueue& queue) { (*static_cast<const Worker*>(context))(queue); }, &worker);
}

// Calls `body(Range)` on blocks that cover [0, items).
template <class Body>
void parallel_blocks(int64_t items, int64_t work, const Body& body) {
  if (items == 0) return;
  const int64_t threads = threads_for(work), size = ceil_div(items, tasks_for(threads));
  parallel_workers(ceil_div(items, size), threads, [&](TaskQueue& queue) {
    for (int64_t task = 0; queue.pop(task);) body(block_of(items, size, task));
  });
}

}  // namespace regionops
