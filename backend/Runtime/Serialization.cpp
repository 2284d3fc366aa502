// The stored form is "FLYX", a version, a CRC-32 of the rest, and then the fields in the order of
// `fieldsOf`. An integer is eight bytes, low first. A string or a list starts with its length.
// Packages outlive releases: a change needs a new version, and the old ones must stay readable.
#include "Runtime/Error.h"
#include "Runtime/Executable.h"

#include <tuple>
#include <zlib.h>

namespace fly::runtime {
namespace {

constexpr std::string_view kMagic = "FLYX";
constexpr int64_t kVersion = 1;
constexpr int kDeepestNesting = 1000;

template <typename T>
auto fieldsOf(T &x) {
  using Type = std::remove_const_t<T>;
  if constexpr (std::is_same_v<Type, SizeFormula>)
    return std::tie(x.kind, x.value, x.operands);
  else if constexpr (std::is_same_v<Type, KernelBinary>)
    return std::tie(x.key, x.name, x.code, x.work, x.itemSize, x.blockThreads, x.sharedBytes);
  else if constexpr (std::is_same_v<Type, Chip>)
    return std::tie(x.name, x.features);
  else if constexpr (std::is_same_v<Type, Input>)
    return std::tie(x.type, x.rank, x.isHostScalar);
  else if constexpr (std::is_same_v<Type, Guard>)
    return std::tie(x.value, x.least, x.most);
  else if constexpr (std::is_same_v<Type, Buffer>)
    return std::tie(x.type, x.sizes, x.strides);
  else if constexpr (std::is_same_v<Type, Argument>)
    return std::tie(x.kind, x.position, x.value);
  else if constexpr (std::is_same_v<Type, Launch>)
    return std::tie(x.kernel, x.arguments);
  else if constexpr (std::is_same_v<Type, View>)
    return std::tie(x.buffer, x.sizes, x.strides, x.offset);
  else if constexpr (std::is_same_v<Type, Product>)
    return std::tie(x.views);
  else if constexpr (std::is_same_v<Type, Plan>)
    return std::tie(x.guards, x.buffers, x.steps, x.outputs);
  else
    return std::tie(x.chip, x.sizeCount, x.integerCount, x.inputs, x.fault, x.kernels, x.plans);
}

int64_t checksum(std::string_view bytes) {
  return static_cast<int64_t>(
      crc32_z(0, reinterpret_cast<const Bytef *>(bytes.data()), bytes.size()));
}

struct Writer {
  void write(std::string_view text) {
    write(text.size());
    bytes += text;
  }
  void write(const std::string &text) { write(std::string_view(text)); }
  void write(const ScalarType *type) { write(type->name); }
  void write(const Step &step) {
    write(step.index());
    std::visit([&](const auto &each) { write(each); }, step);
  }

  template <typename T>
  void write(const std::vector<T> &list) {
    write(list.size());
    for (const T &each : list)
      write(each);
  }

  template <typename T>
  void write(const T &value) {
    if constexpr (std::is_class_v<T>) {
      std::apply([&](const auto &...fields) { (write(fields), ...); }, fieldsOf(value));
    } else {
      for (int shift = 0; shift < 64; shift += 8)
        bytes += static_cast<char>(static_cast<uint64_t>(value) >> shift);
    }
  }

  std::string bytes;
};

void expect(bool isSound) {
  if (!isSound)
    refuse("the compiled kernels are damaged");
}

struct Reader {
  std::string_view take(uint64_t length) {
    expect(length <= rest.size());
    std::string_view taken = rest.substr(0, length);
    rest.remove_prefix(length);
    return taken;
  }

  int64_t integer() {
    uint64_t value = 0;
    for (char byte : take(8))
      value = value >> 8 | uint64_t(static_cast<uint8_t>(byte)) << 56;
    return static_cast<int64_t>(value);
  }

  uint64_t upTo(uint64_t most) {
    auto value = static_cast<uint64_t>(integer());
    expect(value <= most);
    return value;
  }

  void read(int64_t &value) { value = integer(); }
  void read(bool &value) { value = upTo(1); }
  void read(std::string &text) { text = take(integer()); }
  void read(const ScalarType *&type) { type = &ScalarType::named(take(integer())); }
  void read(SizeFormula::Kind &kind) {
    kind = SizeFormula::Kind(upTo(static_cast<uint64_t>(SizeFormula::Kind::Max)));
  }
  void read(Argument::Kind &kind) {
    kind = Argument::Kind(upTo(static_cast<uint64_t>(Argument::Kind::HostScalar)));
  }
  void read(Step &step) {
    if (upTo(1) == 0)
      read(step.emplace<Launch>());
    else
      read(step.emplace<Product>());
  }

  template <typename T>
  void read(std::vector<T> &list) {
    for (uint64_t left = upTo(rest.size()); left > 0; --left)
      read(list.emplace_back());
  }

  template <typename T>
  void read(T &value) {
    expect(++depth < kDeepestNesting);
    std::apply([&](auto &...fields) { (read(fields), ...); }, fieldsOf(value));
    --depth;
    if constexpr (std::is_same_v<T, SizeFormula>)
      expect(value.operands.size() == (value.kind > SizeFormula::Kind::Symbol ? 2 : 0));
  }

  std::string_view rest;
  int depth = 0;
};

} // namespace

std::string serialize(const Executable &executable) {
  Writer body, header = {std::string(kMagic)};
  body.write(executable);
  header.write(kVersion);
  header.write(checksum(body.bytes));
  return header.bytes + body.bytes;
}

Executable deserialize(std::string_view bytes) {
  Reader reader = {bytes};
  expect(reader.take(kMagic.size()) == kMagic);
  int64_t version = reader.integer();
  if (version > kVersion)
    refuse("the compiled kernels have format ", version, ", and this fly-torch reads up to ",
           kVersion, ": upgrade it");
  int64_t stored = reader.integer();
  expect(version > 0 && stored == checksum(reader.rest));
  Executable executable;
  reader.read(executable);
  expect(reader.rest.empty());
  return executable;
}

} // namespace fly::runtime
