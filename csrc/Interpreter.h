// What the ops ask of Python, where there is one. It names neither torch's types nor Python's, as
// the ops' library and the Python module each have only one of the two.
#pragma once

#include "Runtime/Device.h"

#include <exception>

namespace fly {

struct TensorArgument {
  const runtime::ScalarType *type;
  /// As `torch.device` takes it.
  std::string device;
  std::vector<int64_t> sizes, strides;
};

using DirectArgument =
    std::variant<std::monostate, bool, int64_t, std::string, std::vector<int64_t>,
                 const runtime::ScalarType *, TensorArgument, std::vector<TensorArgument>>;

/// What one call of a direct op comes to: a few kernels, and views between them. The first slots
/// are the call's tensors, and each step adds its outputs.
struct Program {
  struct Operand {
    int64_t slot;
    /// Whether it is the slot's own tensor, and needs no view.
    bool isWhole;
    std::vector<int64_t> sizes, strides;
    int64_t offset;
  };

  struct Step {
    std::string description;
    std::vector<Operand> inputs;
    std::vector<int64_t> numbers;
  };

  /// The device's chip is unknown, so there are no kernels: `fly_plain::op` serves the call.
  bool isPlain = false;
  std::vector<Step> steps;
  std::vector<Operand> outputs;
  /// What an index out of range means to the caller.
  std::string fault;
};

/// A Python exception passes through the ops as a C++ one, and torch raises it again.
class Interpreter {
public:
  virtual Program plan(std::string_view op, const std::vector<DirectArgument> &arguments) = 0;
  /// Allocates and frees a tensor. The stable ABI drops what torch throws, and this does not.
  virtual void tryToAllocate(const TensorArgument &tensor) = 0;
  /// What a Python kernel has just raised on this thread, if anything, for the same reason.
  virtual std::exception_ptr takeError() = 0;

protected:
  ~Interpreter() = default;
};

} // namespace fly

/// Gives torch's thread pool.
extern "C" __attribute__((visibility("default"))) fly::runtime::ParallelFor
flyAttachInterpreter(fly::Interpreter *interpreter);
