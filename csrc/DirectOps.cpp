// torch.ops.fly.linear and its kin. Each is a plain-PyTorch function that goes through the
// compiler. The first call with some format and layouts asks Python for a program; later ones only
// run it.
#include "Ops.h"
#include "Program.h"
#include "Support/ForkSafeMutex.h"
#include "Support/Json.h"

namespace fly {
namespace {

struct DirectOp {
  StringLiteral name, schema;
  /// A letter for each argument: Tensor, Parts, Format, Dtype, Bool, Integer, Shape. In lower case
  /// it is optional.
  StringLiteral kinds;
};

// Exported programs name these, so a schema can only gain arguments that have defaults.
constexpr DirectOp kOps[] = {
    {"unpack",
     "(Tensor packed, int bits, bool signed=False, bool msb_first=False, SymInt? count=None)"
     " -> Tensor",
     "TIBBi"},
    {"pack", "(Tensor values, int bits, bool signed=False, bool msb_first=False) -> Tensor",
     "TIBB"},
    {"dequantize", "(Tensor[] parts, str format, ScalarType dtype, int[]? shape=None) -> Tensor",
     "PFDs"},
    {"quantize", "(Tensor weight, str format) -> Tensor[]", "TF"},
    {"linear",
     "(Tensor x, Tensor[] parts, str format, Tensor? bias=None, int[]? shape=None) -> Tensor",
     "TPFts"},
    {"moe_linear",
     "(Tensor x, Tensor[] parts, str format, Tensor expert_ids, Tensor? bias=None,"
     " int[]? shape=None) -> Tensor",
     "TPFTts"},
    // `linear` with no gradient: registering one puts Python in the way of every call.
    {"_forward_linear",
     "(Tensor x, Tensor[] parts, str format, Tensor? bias, int[]? shape) -> Tensor", "TPFts"},
    {"_transposed_linear",
     "(Tensor x, Tensor[] parts, str format, Tensor? expert_ids, int[]? shape) -> Tensor", "TPFts"},
};

constexpr size_t kMaxPrograms = 4096;

Planner *planner = nullptr;

/// One call, which owns what the dispatcher passed.
class Call {
public:
  Call(const DirectOp &op, const abi::StackValue *stack) : op(op) {
    for (char kind : op.kinds)
      arguments.push_back(take(kind, *stack++));
  }

  void run(OwnedTensors &results) { program()->run(tensors, results); }

private:
  /// Its numbers, or the positions of its tensors. None if it was None.
  using Argument = std::optional<SmallVector<int64_t, 6>>;

  Argument take(char kind, abi::StackValue value) {
    if (llvm::isLower(kind)) {
      std::optional<abi::StackValue> present = torch.takeOptional(value);
      return present ? take(llvm::toUpper(kind), *present) : std::nullopt;
    }
    Argument argument(std::in_place);
    auto add = [&](abi::StackValue item) {
      if (kind == 'T' || kind == 'P') {
        argument->push_back(std::ssize(tensors));
        tensors.push_back(toHandle(item));
      } else {
        argument->push_back(static_cast<int64_t>(item));
      }
    };
    if (kind == 'F') {
      format = torch.textOf(toHandle(value));
      torch.torch_delete_string(toHandle(value));
    } else if (kind == 'P' || kind == 'S') {
      torch.takeList(value, add);
    } else {
      add(value);
    }
    return argument;
  }

  SmallVector<int64_t, 96> facts() const {
    SmallVector<int64_t, 96> all = {&op - kOps};
    for (const Argument &argument : arguments) {
      all.push_back(argument ? std::ssize(*argument) : -1);
      if (argument)
        all.append(*argument);
    }
    for (abi::Handle tensor : tensors) {
      TensorView view = torch.view(tensor);
      auto [type, index] = torch.deviceOf(tensor);
      all.append({torch.codeOf(*view.dtype), type, index, std::ssize(view.sizes)});
      llvm::append_range(all, view.sizes);
      llvm::append_range(all, view.strides);
    }
    return all;
  }

  json::Value describe(abi::Handle tensor) const {
    TensorView view = torch.view(tensor);
    auto [type, index] = torch.deviceOf(tensor);
    if (type != torch.cpuDevice && type != torch.gpuDevice)
      fail("fly::{0}: expected tensors on a CPU or a GPU, but got another device", op.name);
    return json::Object{{"dtype", view.dtype->name},
                        {"device", type == torch.cpuDevice ? "cpu" : "cuda:" + Twine(index).str()},
                        {"sizes", json::Array(view.sizes)},
                        {"strides", json::Array(view.strides)}};
  }

  json::Value describe(char kind, ArrayRef<int64_t> items) const {
    switch (llvm::toUpper(kind)) {
    case 'T':
      return describe(tensors[items.front()]);
    case 'P':
      return json::Array(llvm::map_range(items, [&](int64_t at) { return describe(tensors[at]); }));
    case 'F':
      return json::fixUTF8(format);
    case 'D':
      return json::Object{{"dtype", torch.dtypeOf(static_cast<int32_t>(items.front())).name}};
    case 'B':
      return (items.front() & 0xFF) != 0;
    case 'I':
      return items.front();
    default:
      return json::Array(items);
    }
  }

  json::Value plan() const {
    json::Array described;
    for (auto [kind, argument] : llvm::zip_equal(op.kinds, arguments))
      described.push_back(argument ? describe(kind, *argument) : nullptr);
    const char *text =
        planner(printJson(json::Object{{"op", op.name}, {"args", std::move(described)}}).c_str());
    if (!text)
      fail("fly::{0} was interrupted", op.name);
    json::Value reply = parseJson(text);
    if (const json::Value *error = optionalField(reply, "error"))
      fail("{0}", asString(*error));
    return reply;
  }

  /// The lock is not held while planning, which needs Python's.
  std::shared_ptr<const Program> program() const {
    static auto &programs = *new llvm::StringMap<std::shared_ptr<const Program>>;
    SmallVector<int64_t, 96> known = facts();
    llvm::SmallString<1024> key(
        {StringRef(reinterpret_cast<const char *>(known.data()), known.size_in_bytes()), format});
    {
      std::scoped_lock lock(forkSafeMutex<Program>());
      if (std::shared_ptr<const Program> found = programs.lookup(key))
        return found;
    }
    auto fresh = std::make_shared<const Program>(plan());
    std::scoped_lock lock(forkSafeMutex<Program>());
    if (programs.size() >= kMaxPrograms)
      programs.clear();
    return programs[key] = fresh;
  }

  const Torch &torch = Torch::get();
  const DirectOp &op;
  OwnedTensors tensors;
  SmallVector<Argument, 6> arguments;
  llvm::SmallString<32> format;
};

template <size_t Op>
void runOp(abi::StackValue *stack, uint64_t /*argumentCount*/, uint64_t /*resultCount*/) {
  OwnedTensors results;
  Call(kOps[Op], stack).run(results);
  stack[0] = kOps[Op].schema.ends_with("[]") ? results.releaseAsList()
                                             : toStackValue(results.pop_back_val());
}

} // namespace

void registerDirectOps(Planner *plan) {
  planner = plan;
  []<size_t... Op>(std::index_sequence<Op...>) {
    (Torch::get().define(kOps[Op].name.str(), kOps[Op].schema, runOp<Op>), ...);
  }(std::make_index_sequence<std::size(kOps)>());
}

} // namespace fly
