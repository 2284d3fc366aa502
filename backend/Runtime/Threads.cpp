#include "Runtime/Threads.h"

#include <pthread.h>

namespace fly::runtime {
namespace {

std::mutex tables;
/// It prefers readers, so a thread may wait for others that take it too.
pthread_rwlock_t slowWork = PTHREAD_RWLOCK_INITIALIZER;

void beforeFork() {
  pthread_rwlock_wrlock(&slowWork);
  tables.lock();
}

void inParent() {
  tables.unlock();
  pthread_rwlock_unlock(&slowWork);
}

void inChild() {
  tables.unlock();
  // The lock knows its writer by a thread id, which the child does not have.
  pthread_rwlock_init(&slowWork, nullptr);
}

[[maybe_unused]] const int kRegistered = pthread_atfork(beforeFork, inParent, inChild);

} // namespace

std::unique_lock<std::mutex> lockTables() { return std::unique_lock(tables); }

DelayFork::DelayFork() { pthread_rwlock_rdlock(&slowWork); }

DelayFork::~DelayFork() { pthread_rwlock_unlock(&slowWork); }

} // namespace fly::runtime
