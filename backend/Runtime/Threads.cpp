#include "Runtime/Threads.h"

#include <pthread.h>

namespace fly::runtime {
namespace {

std::mutex tables;
/// It prefers readers, so a thread may wait for others that take it too.
pthread_rwlock_t slowWork = PTHREAD_RWLOCK_INITIALIZER;

[[maybe_unused]] const int kRegistered = pthread_atfork(
    [] {
      pthread_rwlock_wrlock(&slowWork);
      tables.lock();
    },
    [] {
      tables.unlock();
      pthread_rwlock_unlock(&slowWork);
    },
    [] {
      tables.unlock();
      // The lock knows its writer by a thread id, which the child does not have.
      pthread_rwlock_init(&slowWork, nullptr);
    });

} // namespace

std::unique_lock<std::mutex> lockTables() { return std::unique_lock(tables); }

DelayFork::DelayFork() { pthread_rwlock_rdlock(&slowWork); }

DelayFork::~DelayFork() { pthread_rwlock_unlock(&slowWork); }

} // namespace fly::runtime
