#include "pool.h"

namespace headlong {

void* Scratch::bytes(size_t size) {
  if (size > lines_.size() * sizeof(Line)) lines_ = std::vector<Line>(size / sizeof(Line) * 5 / 4 + 1);
  return lines_.data();
}

Pool::Pool(int threads) : own_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { work(own_[thread]); });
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
  tasks_ = tasks, closure_ = closure, call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  unclaimed_ = tasks;
  if (sleepers_ > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  drain(own_[0]);
  await([this] { return unfinished_.load(std::memory_order_acquire) == 0; }, false);
}

void Pool::drain(Scratch& own) {
  int finished = 0;
  for (int left = unclaimed_; left > 0;) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    call_(closure_, tasks_ - left, own);
    ++finished;
    left = unclaimed_;
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void Pool::work(Scratch& own) {
  const auto called = [this] { return unclaimed_ > 0 || stopping_; };
  while (!stopping_) {
    if (!await(called, true)) {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      if (!called()) wake_.wait(lock);  // any wake-up means that a step has begun, even if its first op is over
      --sleepers_;
    }
    drain(own);
  }
}

}  // namespace headlong
