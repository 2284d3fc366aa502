// All that running a piece of a graph needs, with no IR.
//
// A call brings tensors and numbers: first its sizes, then its run-time integers. The symbols of
// every formula here are those sizes and then, for each input, its alignment, sizes and strides.
// So for `y = decode(packed)` with one size, the rows, and a matrix `packed`:
//
//   symbols  s0 = rows; s1 = packed's alignment; s2, s3 = its sizes; s4, s5 = its strides
//   guards   2 <= s0, s2 - s0 = 0, s3 = 64, 16 <= s1, ...
//   buffers  1 = float32[s0, 128]      (buffer 0 is the input)
//   steps    kernel 0 (address 0, address 1, size s0)
//   outputs  1
#pragma once

#include "Runtime/KernelBinary.h"

#include <limits>
#include <variant>

namespace fly::runtime {

struct Chip {
  /// "sm_90", "gfx942" or a CPU's model.
  std::string name;
  /// Empty for a GPU. A CPU is known by these alone, as Linux names them.
  std::vector<std::string> features;
};

struct Input {
  const ScalarType *type = nullptr;
  int64_t rank = 0;
  /// One element on the CPU, which kernels take by value.
  bool isHostScalar = false;
};

struct Guard {
  SizeFormula value;
  int64_t least = std::numeric_limits<int64_t>::min(), most = std::numeric_limits<int64_t>::max();

  bool operator==(const Guard &) const = default;
};

/// An output, a temporary or a workspace. It is not cleared.
struct Buffer {
  const ScalarType *type = nullptr;
  std::vector<SizeFormula> sizes, strides;
};

struct Argument {
  /// Packages store these numbers.
  enum class Kind : uint8_t {
    /// Of the buffer `position`, and `value` bytes on.
    Address,
    /// `value`. These are the symbols of the kernel's `work`.
    Size,
    /// The run-time integer at `position`.
    Integer,
    /// The bits of the input `position`.
    HostScalar,
  };

  Kind kind = Kind::Address;
  int64_t position = 0;
  SizeFormula value = {};
};

struct Launch {
  int64_t kernel = 0;
  std::vector<Argument> arguments;
};

/// The offset is in elements.
struct View {
  int64_t buffer = 0;
  std::vector<SizeFormula> sizes, strides;
  SizeFormula offset = {};
};

/// The framework's own product. The views are the result, two matrices or batches of them, and
/// perhaps a bias.
struct Product {
  std::vector<View> views;
};

/// Packages store the position of the alternative.
using Step = std::variant<Launch, Product>;

struct Plan {
  std::vector<Guard> guards;
  /// Numbered on from the inputs. Each lives from the first step that names it to the last.
  std::vector<Buffer> buffers;
  std::vector<Step> steps;
  std::vector<int64_t> outputs;
};

struct Executable {
  Chip chip;
  int64_t sizeCount = 0, integerCount = 0;
  std::vector<Input> inputs;
  /// What an index out of range means to the caller, if anything.
  std::string fault;
  std::vector<KernelBinary> kernels;
  /// A call takes the first whose guards all hold.
  std::vector<Plan> plans;
};

/// The values of the symbols for a call.
std::vector<int64_t> symbolsOf(std::span<const Tensor> inputs, Integers sizes);

std::string serialize(const Executable &executable);
/// Reads what any release up to this one wrote. Throws if it is damaged, or from a later one.
Executable deserialize(std::string_view bytes);

} // namespace fly::runtime
