#include "cpu/parallel.h"

#include <torch/csrc/stable/ops.h>

#include <exception>

namespace regionops {

int64_t threads_for(int64_t work) {
  constexpr int64_t kWorkPerThread = 24 << 10;  // A few microseconds: what waking a thread costs.
  return clamped<int64_t>(work / kWorkPerThread, 1, torch::stable::get_num_threads());
}

void run_workers(int64_t tasks, int64_t threads, void (*worker)(const void*, TaskQueue&),
                 const void* context) {
  TaskQueue queue(tasks);
  threads = lesser(threads, tasks);
  if (threads <= 1) return worker(context, queue);

  // The stable ABI would flatten an exception to "API call failed".
  std::exception_ptr error;
  std::atomic_flag failed;
  torch::stable::parallel_for(0, threads, 1, [&](int64_t /*begin*/, int64_t /*end*/) {
    try {
      worker(context, queue);
    } catch (...) {
      if (!failed.test_and_set()) error = std::current_exception();
    }
  });
  if (error) std::rethrow_exception(error);
}

}  // namespace regionops
