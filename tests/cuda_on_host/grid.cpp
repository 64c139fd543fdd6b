// The threads of a block are fibers that take turns at barriers. This file is built without the sanitizers,
// and tells them only of the ordering that a GPU would promise.
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "cuda/runtime.h"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" {
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void* address);
[[gnu::weak]] void __tsan_release(void* address);
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace {

constexpr int kWarp = 32, kMostThreads = 256;
constexpr size_t kStackBytes = (size_t{64} << 10) + 320;  // Off a power of two, for the caches.
constexpr unsigned kSwitchWithoutOrdering = 1;

struct Fiber {
  std::array<void*, 5> paused{};  // Null until it has run.
  void* sanitizer = nullptr;
  Fiber* next = nullptr;  // In the Queue that it waits in.
  unsigned thread = 0;
  std::array<double, 2> offered{};  // To a shuffle, by its generation's parity.
};

class Queue {
 public:
  void push(Fiber& fiber) { append({&fiber, &fiber}); }
  void take_all(Queue& other) {
    if (other.ends_.first != nullptr) append(std::exchange(other.ends_, {}));
  }
  Fiber* pop() {
    if (ends_.first == ends_.last) return std::exchange(ends_, {}).first;
    return std::exchange(ends_.first, ends_.first->next);
  }

 private:
  struct Ends {
    Fiber *first, *last;
  } ends_{};

  void append(Ends more) {
    (ends_.first == nullptr ? ends_.first : ends_.last->next) = more.first;
    ends_.last = more.last;
  }
};

struct Barrier {
  Queue waiting;
  int arrived = 0;
  unsigned generation = 0;
  std::array<unsigned, 2> votes{};  // By the generation's parity. Their addresses also carry the ordering.
};

struct Grid {
  unsigned thread = 0, block = 0;
  int threads = 0, unfinished = 0;
  const std::function<void()>* body = nullptr;
  Fiber launcher;
  std::array<Fiber, kMostThreads> fibers;
  Queue ready;
  Barrier block_barrier;
  std::array<Barrier, kMostThreads / kWarp> warp_barriers;
  char started = 0, finished = 0;
  std::mt19937 random;  // Unseeded, so that a failure repeats.
  std::mutex mutex;
} grid;

std::array<ucontext_t, kMostThreads> starts;
std::array<std::array<char, kStackBytes>, kMostThreads> stacks;

void release(void* address) {
  if (__tsan_release != nullptr) __tsan_release(address);
}

void acquire(void* address) {
  if (__tsan_acquire != nullptr) __tsan_acquire(address);
}

[[gnu::noinline]] void resume(Fiber& fiber) {
  if (fiber.paused[1] == nullptr) setcontext(&starts[fiber.thread]);
  __builtin_longjmp(fiber.paused.data(), 1);
}

// Lets the next fiber run. swapcontext would take most of the time, in system calls.
[[gnu::noinline]] void pause(Fiber& self) {
  Fiber* next = grid.unfinished == 0 ? &grid.launcher : grid.ready.pop();
  if (next == nullptr) {
    std::fputs("some threads wait at a barrier that others never reach\n", stderr);
    std::abort();
  }
  grid.thread = next->thread;
  if (__tsan_switch_to_fiber != nullptr) __tsan_switch_to_fiber(next->sanitizer, kSwitchWithoutOrdering);
  if (__builtin_setjmp(self.paused.data()) == 0) resume(*next);
}

// Returns the votes of all the parties.
unsigned arrive(Barrier& barrier, int parties, unsigned vote, bool orders_memory) {
  Fiber& self = grid.fibers[grid.thread];
  unsigned& votes = barrier.votes[barrier.generation % 2];
  votes = barrier.arrived == 0 ? vote : votes | vote;
  if (orders_memory) release(&votes);
  if (++barrier.arrived == parties) {
    barrier.arrived = 0;
    ++barrier.generation;
    grid.ready.take_all(barrier.waiting);
  } else {
    barrier.waiting.push(self);
    pause(self);
  }
  if (orders_memory) acquire(&votes);
  return votes;
}

void fiber_main() {
  for (;;) {
    acquire(&grid.started);
    (*grid.body)();
    release(&grid.finished);
    --grid.unfinished;
    pause(grid.fibers[grid.thread]);
  }
}

void wake(unsigned thread) {
  Fiber& fiber = grid.fibers[thread];
  grid.ready.push(fiber);
  if (fiber.paused[1] != nullptr) return;
  fiber.thread = thread;
  getcontext(&starts[thread]);
  starts[thread].uc_stack = {stacks[thread].data(), 0, kStackBytes};
  makecontext(&starts[thread], fiber_main, 0);
  if (__tsan_create_fiber != nullptr) fiber.sanitizer = __tsan_create_fiber(0);
}

std::vector<unsigned> shuffled(int64_t count) {
  std::vector<unsigned> order(count);
  std::ranges::iota(order, 0);
  std::ranges::shuffle(order, grid.random);
  return order;
}

void run_fibers(const std::vector<unsigned>& order) {
  std::ranges::for_each(order, wake);
  grid.unfinished = grid.threads;
  release(&grid.started);
  pause(grid.launcher);
  acquire(&grid.finished);
}

}  // namespace

unsigned current_thread() { return grid.thread; }
unsigned current_block() { return grid.block; }

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
void __syncthreads() { arrive(grid.block_barrier, grid.threads, 0, true); }

void __syncwarp() { arrive(grid.warp_barriers[grid.thread / kWarp], kWarp, 0, true); }

unsigned __ballot_sync(unsigned /*mask*/, bool vote) {
  return arrive(grid.warp_barriers[grid.thread / kWarp], kWarp, vote ? 1U << grid.thread % kWarp : 0, false);
}

double shuffle(double value, int distance) {
  const unsigned thread = grid.thread, parity = grid.warp_barriers[thread / kWarp].generation % 2;
  grid.fibers[thread].offered[parity] = value;
  __ballot_sync(~0U, false);
  return grid.fibers[thread ^ distance].offered[parity];
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

void regionops::cuda::run_grid(int64_t blocks, int threads, bool has_barriers,
                               const std::function<void()>& thread) {
  const std::lock_guard lock(grid.mutex);
  grid.threads = threads;
  grid.body = &thread;
  if (__tsan_get_current_fiber != nullptr) grid.launcher.sanitizer = __tsan_get_current_fiber();
  const std::vector<unsigned> order = shuffled(threads);
  for (const unsigned block : shuffled(blocks)) {
    grid.block = block;
    if (has_barriers) {
      run_fibers(order);
      continue;
    }
    for (const unsigned index : order) {
      grid.thread = index;
      thread();
    }
  }
}
