#include "Driver/Threads.h"

#include "Runtime/Threads.h"
#include "Support/Error.h"

#include "llvm/Support/Threading.h"

#include <atomic>
#include <cfenv>
#include <pthread.h>

namespace fly {
namespace {

constexpr size_t kStackBytes = size_t(256) << 20;
constexpr size_t kMaxThreads = 16;

struct Jobs {
  function_ref<void(size_t)> work;
  std::vector<std::exception_ptr> thrown;
  std::atomic<size_t> next = 0;

  static void *serve(void *argument) {
    auto &jobs = *static_cast<Jobs *>(argument);
    // The caller may flush subnormals, which would change the tables that are worked out here.
    std::fesetenv(FE_DFL_ENV);
    for (size_t position = jobs.next++; position < jobs.thrown.size(); position = jobs.next++) {
      try {
        jobs.work(position);
      } catch (...) {
        jobs.thrown[position] = std::current_exception();
      }
    }
    return nullptr;
  }
};

} // namespace

void onCompilerThreads(size_t count, function_ref<void(size_t)> work) {
  // LLVM has locks of its own, which a child must not find held.
  runtime::DelayFork delay;
  Jobs jobs = {work, std::vector<std::exception_ptr>(count)};
  size_t cores = llvm::hardware_concurrency().compute_thread_count();
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  SmallVector<pthread_t> threads;
  int status = 0;
  while (status == 0 && threads.size() < std::min({count, cores, kMaxThreads})) {
    pthread_t thread = {};
    status = pthread_create(&thread, &attributes, Jobs::serve, &jobs);
    if (status == 0)
      threads.push_back(thread);
  }
  pthread_attr_destroy(&attributes);
  if (status != 0 && threads.empty())
    fail("cannot start the compiler's thread: {0}", std::strerror(status));
  for (pthread_t thread : threads)
    pthread_join(thread, nullptr);
  for (const std::exception_ptr &thrown : jobs.thrown)
    if (thrown)
      std::rethrow_exception(thrown);
}

} // namespace fly
