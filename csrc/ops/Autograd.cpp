#include "ops/Autograd.h"

#include <algorithm>

namespace fly {
namespace {

bool call(const char *op, StableIValue *stack) {
  return torch_call_dispatcher(op, "", stack, TORCH_ABI_VERSION) == TORCH_SUCCESS;
}

/// Only the dispatcher knows what else lies below Autograd, so an op goes there to look.
bool reachesDevice(const std::vector<Tensor> &tensors) {
  StableIValue stack[] = {from(tensors)};
  return call("fly_autograd::reaches_device", stack) && to<bool>(stack[0]);
}

template <bool Answer>
bool answer(const std::vector<Tensor> & /*tensors*/) {
  return Answer;
}

bool hasDerivative(const Tensor &tensor) {
  std::string_view type = layoutOf(tensor).type->name;
  if (!type.starts_with("float") && type != "bfloat16")
    return false;
  // Torch has only the level 0.
  StableIValue stack[] = {from(tensor), from(int64_t(0))};
  if (!call("aten::_unpack_dual", stack))
    return true;
  auto primal = to<Tensor>(stack[0]), tangent = to<Tensor>(stack[1]);
  if (tangent.defined() || !aoti_torch_grad_mode_is_enabled())
    return tangent.defined();
  // The primal is a view, which has a history only if its base requires a gradient.
  stack[0] = from(primal);
  return !call("aten::is_leaf", stack) || !to<bool>(stack[0]);
}

} // namespace

bool needsPython(const std::vector<Tensor> &tensors) {
  return !reachesDevice(tensors) || std::ranges::any_of(tensors, hasDerivative);
}

STABLE_TORCH_LIBRARY_FRAGMENT(fly_autograd, library) {
  library.def("reaches_device(Tensor[] tensors) -> bool");
}

#define FLY_ANSWER(key, value)                                                                     \
  STABLE_TORCH_LIBRARY_IMPL(fly_autograd, key, library) {                                          \
    library.impl("reaches_device", TORCH_BOX(&answer<value>));                                     \
  }

FLY_ANSWER(CPU, true)
FLY_ANSWER(CUDA, true)
FLY_ANSWER(CompositeExplicitAutograd, false)
FLY_ANSWER(PythonDispatcher, false)
FLY_ANSWER(Python, false)
FLY_ANSWER(Functionalize, false)
FLY_ANSWER(FuncTorchDynamicLayerBackMode, false)
FLY_ANSWER(Negative, false)
FLY_ANSWER(ZeroTensor, false)

} // namespace fly
