// The private ops that a compiled graph calls. All take a description, its tensors and its
// integers. A list costs about a microsecond, so the common cases have ops without any:
//
//   fly::_run3(description, a, b, c) -> Tensor
//   fly::_run3_sized(description, a, b, c, numbers) -> Tensor
//   fly::_run_any(description, tensors, numbers) -> Tensor
//   fly::_run(description, tensors, numbers) -> Tensor[]
//
// One that also writes some tensors in place cannot give a list, or PyTorch could not trace it:
//
//   fly::_update2(description, tensors, targets, numbers) -> (Tensor, Tensor)
#include "Runtime/Error.h"
#include "ops/Running.h"

namespace fly {
namespace {

constexpr size_t kMaxFixedTensors = 8, kMaxUpdateResults = 4;

/// Owns a string from the dispatcher. Making a `std::string` of it would copy it once more.
class Description {
public:
  explicit Description(StableIValue value) : handle(to<StringHandle>(value), torch_delete_string) {}

  runtime::Runner &runner() const {
    const char *text = nullptr;
    size_t length = 0;
    TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle.get(), &text));
    TORCH_ERROR_CODE_CHECK(torch_string_length(handle.get(), &length));
    return runnerOf({text, length});
  }

private:
  std::unique_ptr<StringOpaque, decltype(&torch_delete_string)> handle;
};

StableIValue onlyOf(const std::vector<Tensor> &results) {
  if (results.size() != 1)
    runtime::refuse("expected a kernel with one output, but it has ", results.size());
  return from(results.front());
}

template <bool HasNumbers>
void runFixed(StableIValue *stack, uint64_t argumentCount, uint64_t /*resultCount*/) {
  Description description(stack[0]);
  std::vector<Tensor> inputs;
  inputs.reserve(argumentCount);
  for (StableIValue tensor : std::span(stack + 1, argumentCount - (HasNumbers ? 2 : 1)))
    inputs.push_back(to<Tensor>(tensor));
  auto numbers =
      HasNumbers ? to<std::vector<int64_t>>(stack[argumentCount - 1]) : std::vector<int64_t>();
  stack[0] = onlyOf(run(description.runner(), inputs, numbers));
}

template <bool GivesList>
void runAny(StableIValue *stack, uint64_t /*argumentCount*/, uint64_t /*resultCount*/) {
  Description description(stack[0]);
  auto inputs = to<std::vector<Tensor>>(stack[1]);
  auto numbers = to<std::vector<int64_t>>(stack[2]);
  std::vector<Tensor> results = run(description.runner(), inputs, numbers);
  stack[0] = GivesList ? from(results) : onlyOf(results);
}

void update(StableIValue *stack, uint64_t /*argumentCount*/, uint64_t resultCount) {
  Description description(stack[0]);
  auto inputs = to<std::vector<Tensor>>(stack[1]);
  for (Tensor &target : to<std::vector<Tensor>>(stack[2]))
    inputs.push_back(std::move(target));
  auto numbers = to<std::vector<int64_t>>(stack[3]);
  std::vector<Tensor> results = run(description.runner(), inputs, numbers);
  if (results.size() != resultCount)
    runtime::refuse("expected a kernel with ", resultCount, " outputs, but it has ",
                    results.size());
  for (size_t position = 0; position < resultCount; ++position)
    stack[position] = from(results[position]);
}

struct RegionOp {
  std::string name, schema;
  void (*kernel)(StableIValue *, uint64_t, uint64_t);
};

std::vector<RegionOp> regionOps() {
  // `int[]` would make Dynamo recompile for each value.
  std::string lists = "(str description, Tensor[] tensors, SymInt[] numbers) -> Tensor";
  std::vector<RegionOp> ops = {{"_run", lists + "[]", runAny<true>},
                               {"_run_any", lists, runAny<false>}};
  std::string arguments = "(str description";
  for (size_t count = 1; count <= kMaxFixedTensors; ++count) {
    arguments += ", Tensor tensor" + std::to_string(count);
    std::string name = "_run" + std::to_string(count);
    ops.push_back({name, arguments + ") -> Tensor", runFixed<false>});
    ops.push_back({name + "_sized", arguments + ", SymInt[] numbers) -> Tensor", runFixed<true>});
  }
  std::string results;
  for (size_t count = 0; count <= kMaxUpdateResults; ++count) {
    ops.push_back(
        {"_update" + std::to_string(count),
         "(str description, Tensor[] tensors, Tensor(a!)[] targets, SymInt[] numbers) -> (" +
             results + ")",
         update});
    results += count == 0 ? "Tensor" : ", Tensor";
  }
  return ops;
}

} // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fly, library) {
  for (const RegionOp &op : regionOps())
    library.def((op.name + op.schema).c_str());
}

STABLE_TORCH_LIBRARY_IMPL(fly, CompositeExplicitAutograd, library) {
  for (const RegionOp &op : regionOps())
    library.impl(op.name.c_str(), op.kernel);
}

} // namespace fly
