// The worker threads that kernels share their work between.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <thread>
#include <vector>

namespace headlong {

using Clock = std::chrono::steady_clock;

// Long enough to bridge the Python between two steps, as waking a thread costs more than most ops.
constexpr auto kStayAwake = std::chrono::milliseconds(1);

// Spins for some microseconds, and from then on offers the core to others between looks. False if it gave up.
template <class Ready>
bool await(const Ready& ready, bool may_give_up) {
  for (int spin = 0; spin < 1000; ++spin) {
    if (ready()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  for (const auto deadline = Clock::now() + kStayAwake; !ready(); std::this_thread::yield()) {
    if (may_give_up && Clock::now() > deadline) return false;
  }
  return true;
}

// Memory that is kept between ops.
class Scratch {
 public:
  // At least `count` values, aligned to a cache line. What an earlier call returned is lost.
  template <class T>
  T* get(size_t count) {
    return static_cast<T*>(bytes(count * sizeof(T)));
  }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  void* bytes(size_t size);
  std::vector<Line> lines_;
};

// Each thread gets a run of neighbouring tasks, so that it reads memory in one sweep, and then takes from the others'.
// A loop ends when its tasks do, not when every thread has turned up. So a thread that the system has set aside delays
// at most the task that it holds. Idle workers sleep.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return static_cast<int>(members_.size()); }
  Scratch& shared() { return shared_; }

  // Calls body(task, the running thread's scratch) for each task, on this thread and the workers. It must not throw.
  template <class Body>
  void run(int tasks, const Body& body) {
    if (tasks == 1) return body(0, members_[0].scratch);
    dispatch(tasks, &body,
             [](const void* closure, int task, Scratch& own) { (*static_cast<const Body*>(closure))(task, own); });
  }

 private:
  using Call = void (*)(const void*, int, Scratch&);
  void dispatch(int tasks, const void* closure, Call call);
  void drain(int thread) noexcept;  // unwinding would free the loop's body under the other threads
  void work(int thread);
  void stop();

  struct alignas(64) Member {
    std::atomic<int> unclaimed = 0;  // the last so many tasks before `end`
    int end = 0;
    alignas(64) Scratch scratch;
  };

  // The current loop, as is each member's `end`. A thread reads these only while it holds a task, and the loop cannot
  // end before that does.
  alignas(64) const void* closure_ = nullptr;
  Call call_ = nullptr;
  alignas(64) std::atomic<int> unfinished_ = 0;

  alignas(64) std::atomic<int> sleepers_ = 0;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;
  std::condition_variable wake_;

  Scratch shared_;
  std::vector<Member> members_;
  std::vector<std::thread> workers_;
};

}  // namespace headlong
