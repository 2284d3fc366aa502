#pragma once

#include <mutex>
#include <pthread.h>

namespace fly {

/// The process's one mutex for `Purpose`. A fork waits for it, so a child never finds it locked by
/// a thread that it does not have. No thread may hold two of these at once.
template <typename Purpose>
std::mutex &forkSafeMutex() {
  static std::mutex mutex;
  static const int kRegistered =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  (void)kRegistered;
  return mutex;
}

} // namespace fly
