// The thread pool that runs the CPU kernels, with work stealing.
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

// Spins for some microseconds, and then yields between polls. Returns false if it gave up.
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

// Each thread gets a run of neighbouring tasks, so that it reads memory in one sweep, and then steals from the others.
// A loop ends when its tasks do, not when every thread has joined in. So a thread that the system has descheduled
// delays at most the task that it holds. Idle workers sleep.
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
    std::atomic<int> unclaimed = 0;  // how many of the tasks just before `end` no thread has taken
    int end = 0;
    alignas(64) Scratch scratch;
  };

  // These and each member's `end` describe the current loop. A thread reads them only while it holds a task, and the
  // loop cannot end before that task does.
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
