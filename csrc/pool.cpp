#include "pool.h"

#if defined(HEADLONG_CHECKED)
#include <sanitizer/asan_interface.h>
#endif

namespace headlong {

void* Scratch::bytes(size_t size) {
  if (size > lines_.size() * sizeof(Line)) lines_ = std::vector<Line>(size / sizeof(Line) * 5 / 4 + 1);
#if defined(HEADLONG_CHECKED)  // the spare room would hide an overrun
  ASAN_POISON_MEMORY_REGION(lines_.data(), lines_.size() * sizeof(Line));
  ASAN_UNPOISON_MEMORY_REGION(lines_.data(), size);
#endif
  return lines_.data();
}

Pool::Pool(int threads) : members_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { work(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (auto& worker : workers_) worker.join();
}

void Pool::dispatch(int tasks, const void* closure, Call call) {
  closure_ = closure, call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (int thread = 0, start = 0; start < tasks; ++thread) {
    Member& member = members_[thread];
    const int share = (tasks - start + threads() - thread - 1) / (threads() - thread);
    member.end = start += share;
    member.unclaimed.store(share, std::memory_order_release);
  }
  std::atomic_thread_fence(std::memory_order_seq_cst);  // a worker sees its tasks, or this sees that it sleeps
  if (sleepers_ > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  drain(0);
  await([this] { return unfinished_.load(std::memory_order_acquire) == 0; }, false);
}

void Pool::drain(int thread) noexcept {
  int finished = 0;
  for (int turn = 0; turn < threads(); ++turn) {
    Member& owner = members_[(thread + turn) % threads()];
    for (int left = owner.unclaimed; left > 0;) {
      if (!owner.unclaimed.compare_exchange_weak(left, left - 1)) continue;
      call_(closure_, owner.end - left, members_[thread].scratch);
      ++finished;
      left = owner.unclaimed;
    }
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void Pool::work(int thread) {
  const auto called = [&] { return members_[thread].unclaimed > 0 || stopping_; };
  while (!stopping_) {
    if (!await(called, true)) {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      if (!called()) wake_.wait(lock);  // any wake-up means that a step has begun, even if its first op is over
      --sleepers_;
    }
    drain(thread);
  }
}

}  // namespace headlong
