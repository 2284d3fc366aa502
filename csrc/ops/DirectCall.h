// One call of a direct op. The first with some format and layouts asks Python for a program; later
// ones only run it.
#pragma once

#include "Runtime/Error.h"
#include "ops/Running.h"

namespace fly {

class DirectCall {
public:
  template <typename... Arguments>
  static std::vector<Tensor> run(std::string_view op, const Arguments &...arguments) {
    DirectCall call;
    call.note(op);
    (call.note(arguments), ...);
    auto write = [&] { return plan(op, {describe(arguments)...}); };
    if (std::optional<std::vector<Tensor>> results = call.run(std::ref(write)))
      return std::move(*results);
    StableIValue stack[] = {from(arguments)...};
    callPython("fly_plain", op, stack);
    return to<std::vector<Tensor>>(stack[0]);
  }

private:
  DirectCall();

  void note(std::string_view text);
  void note(int64_t number) { facts.push_back(number); }
  void note(torch::headeronly::ScalarType type) { note(static_cast<int64_t>(type)); }
  void note(const Tensor &tensor);

  template <typename T>
  void note(const std::vector<T> &list) {
    note(std::ssize(list));
    for (const T &each : list)
      note(each);
  }

  template <typename T>
  void note(const std::optional<T> &value) {
    note(value.has_value());
    if (value)
      note(*value);
  }

  static TensorArgument describe(const Tensor &tensor);
  static DirectArgument describe(const std::vector<Tensor> &tensors);
  static DirectArgument describe(torch::headeronly::ScalarType type) { return &typeOf(type); }

  template <typename T>
  static DirectArgument describe(const T &value) {
    return value;
  }

  template <typename T>
  static DirectArgument describe(const std::optional<T> &value) {
    return value ? DirectArgument(describe(*value)) : DirectArgument();
  }

  static Program plan(std::string_view op, const std::vector<DirectArgument> &arguments);
  /// Nothing if the program is plain.
  std::optional<std::vector<Tensor>> run(const std::function<Program()> &write);

  CallMemory memory;
  /// All that the program depends on.
  std::pmr::vector<int64_t> facts;
  /// See `Program`.
  Inputs slots;
};

} // namespace fly
