// D = A * B + C for a whole wave, and the dot products of one lane.
#include "Matrices.h"

#include "Elements.h"
#include "Hazards.h"
#include "Layouts.h"

#include <cmath>
#include <cstring>
#include <functional>
#include <map>
#include <regex>

namespace fly::simulator {
namespace {

/// Its words start at `first` among the instruction's.
struct Operand {
  const Element &element;
  uint32_t first;
};

/// The factor of a product's terms, given its row, its column and the term.
using Scale = std::function<float(uint32_t, uint32_t, uint32_t)>;

/// The wave has shared its operands.
template <typename Layout>
void addProducts(Operand a, Operand b, const uint32_t *sums, uint32_t *out,
                 const Scale &scale = {}) {
  auto valueAt = [](Operand operand, Holder holder) {
    return operand.element.at(&sharedBy(holder.lane)[operand.first], holder.element);
  };
  for (uint32_t r = 0; r < Layout::kSums; ++r) {
    auto [i, j] = Layout::d(position().thread % waveSize(), r);
    Sum sum(a.element, sums[r]);
    for (uint32_t k = 0; k < Layout::kDepth; ++k)
      sum.add(valueAt(a, Layout::a(i, k, a.element.bits)) *
              valueAt(b, Layout::b(j, k, b.element.bits)) * (scale ? scale(i, j, k) : 1));
    out[r] = sum.bits;
  }
}

template <typename Layout>
Model multiply(std::string_view ofA, std::string_view ofB) {
  return [&a = Element::named(ofA), &b = Element::named(ofB)](const uint32_t *in, uint32_t *out) {
    uint32_t wordsOfA = Layout::kTermsOfA * a.bits / 32,
             words = wordsOfA + Layout::kTermsOfB * b.bits / 32;
    shareInWave({in, words});
    addProducts<Layout>({a, 0}, {b, wordsOfA}, in + words, out);
  };
}

const Element &bytesBy(uint32_t flag) { return Element::named((flag & 1) != 0 ? "s8" : "u8"); }

/// Each operand follows a flag for its sign.
template <typename Layout>
void multiplyByFlags(const uint32_t *in, uint32_t *out) {
  constexpr uint32_t kWords = Layout::kTermsOfA / 4 + 1;
  shareInWave({in, 2 * kWords});
  addProducts<Layout>({bytesBy(in[0]), 1}, {bytesBy(in[kWords]), kWords + 1}, in + 2 * kWords, out);
}

/// After the sums come the two formats, and then for each operand a byte's number and a word of
/// scales. The lane that is 16 times a block's number after a row's first has that block's scale.
Model multiplyScaled(uint32_t wordsOfA, uint32_t wordsOfB) {
  return [=](const uint32_t *in, uint32_t *out) {
    constexpr std::string_view kFormats[] = {"e4m3", "e5m2", "e2m3", "e3m2", "e2m1"};
    uint32_t options = wordsOfA + wordsOfB + 4;
    shareInWave({in, options + 6});
    const Element &a = Element::named(kFormats[in[options]]),
                  &b = Element::named(kFormats[in[options + 1]]);
    if (a.bits > wordsOfA || b.bits > wordsOfB)
      fault("an operand has too few registers for its format");
    auto exponent = [&](uint32_t at, uint32_t line, uint32_t k) {
      return static_cast<int>(sharedBy(k / 32 * 16 + line)[at + 1] >> 8 * in[at] & 0xFF);
    };
    addProducts<Cdna<128>>(
        {a, 0}, {b, wordsOfA}, in + options - 4, out, [&](uint32_t i, uint32_t j, uint32_t k) {
          int ofA = exponent(options + 2, i, k), ofB = exponent(options + 4, j, k);
          return ofA == 0xFF || ofB == 0xFF ? NAN : std::ldexp(1.0F, ofA + ofB - 254);
        });
  };
}

/// One warp's quarter of a wgmma. B lies in matrices of 8 columns by 16 bytes, with no swizzle.
template <typename Layout>
Model multiplyInGroup(uint32_t columns, const Element &a, const Element &b, bool addsToSums) {
  return [=, &a, &b](const uint32_t *in, uint32_t *out) {
    constexpr uint32_t kAddressBits = 0x3FFFF, kFieldBits = 0x3FFF, kInMatrix = Layout::kDepth / 2;
    uint32_t sums = columns / 2, low = in[sums + 4], high = in[sums + 5];
    shareInWave({in + sums, 4});
    if (high > kFieldBits)
      fault("only descriptors with no swizzle are modelled");
    std::span<char> sharedMemory = hazards::sharedMemory();
    size_t start = (low * 16 - reinterpret_cast<uintptr_t>(sharedMemory.data())) & kAddressBits;
    size_t nextTerms = (low >> 16 & kFieldBits) * 16, nextColumns = high * 16;
    // Each lane of the warp answers for some of the matrices.
    for (size_t matrix = position().thread % 32; matrix < columns / 4; matrix += 32)
      hazards::readShared(start + matrix / 2 * nextColumns + matrix % 2 * nextTerms, 128);
    for (uint32_t r = 0; r < sums; ++r) {
      auto [i, j] = Layout::d(position().thread % 32, r % 4);
      Sum sum(a, addsToSums ? in[r] : 0);
      for (uint32_t matrix : {0, 1}) {
        size_t at = start + r / 4 * nextColumns + matrix * nextTerms + j * 16;
        uint32_t column[4];
        if (at + sizeof(column) > sharedMemory.size())
          fault("a wgmma reads out of bounds");
        std::memcpy(column, &sharedMemory[at], sizeof(column));
        for (uint32_t k = 0; k < kInMatrix; ++k) {
          auto [lane, element] = Layout::a(i, matrix * kInMatrix + k, a.bits);
          sum.add(a.at(sharedBy(lane).data(), element) * b.at(column, k));
        }
      }
      out[r] = sum.bits;
    }
  };
}

void dot(Operand a, Operand b, const uint32_t *in, uint32_t sumAt, uint32_t *out) {
  Sum sum(a.element, in[sumAt]);
  for (uint32_t k = 0; k < 32 / a.element.bits; ++k)
    sum.add(a.element.at(in + a.first, k) * b.element.at(in + b.first, k));
  *out = sum.bits;
}

Model dot(std::string_view ofA, std::string_view ofB) {
  return [&a = Element::named(ofA), &b = Element::named(ofB)](const uint32_t *in, uint32_t *out) {
    dot({a, 0}, {b, 1}, in, 2, out);
  };
}

void dotByFlags(const uint32_t *in, uint32_t *out) {
  dot({bytesBy(in[0]), 1}, {bytesBy(in[2]), 3}, in, 4, out);
}

/// For the instructions whose names give their types.
Model findByPattern(const std::string &name) {
  std::smatch parts;
  auto matches = [&](const char *pattern) {
    return std::regex_search(name, parts, std::regex(pattern));
  };
  auto number = [&](size_t part) { return static_cast<uint32_t>(std::stoi(parts[part])); };
  auto float8 = [&](size_t part) { return std::string(parts[part] == "fp8" ? "e4m3" : "e5m2"); };
  if (matches(R"(^wgmma\S*m64n(\d+)k(\d+)\.\w+\.(\w+)\.(\w+) .*\}, \$\d+, ([01]))"))
    return (number(2) == 16 ? multiplyInGroup<Nvidia<16>>
                            : multiplyInGroup<Nvidia<32>>)(number(1), Element::named(parts.str(3)),
                                                           Element::named(parts.str(4)),
                                                           parts[5] == "1");
  if (matches(R"(mma\.m16n8k32\.row\.col\.(?:f32\.)?([sue]\w+)(?:\.([sue]\w+))?(?:\.f32)?$)"))
    return multiply<Nvidia<32>>(parts.str(1), parts.str(parts[2].matched ? 2 : 1));
  if (matches(R"(idp4a\.(.)\.(.)$)"))
    return dot(parts.str(1) + "8", parts.str(2) + "8");
  if (matches(R"(mfma\.f32\.16x16x32\.(..8)\.(..8) on gfx942$)"))
    return multiply<Cdna<32>>(float8(1) + "fnuz", float8(2) + "fnuz");
  if (matches(R"(mfma\.scale\.f32\.16x16x128\.f8f6f4\.v(\d)i32\.v(\d)i32$)"))
    return multiplyScaled(number(1), number(2));
  if (matches(R"(wmma\.f32\.16x16x16\.(..8)\.(..8)\.v8f32\.v2i32$)"))
    return multiply<Rdna4>(float8(1), float8(2));
  return nullptr;
}

} // namespace

Model findMatrixModel(std::string_view name) {
  static const std::map<std::string_view, Model> kModels = {
      {"llvm.nvvm.mma.m16n8k16.row.col.bf16", multiply<Nvidia<16>>("bf16", "bf16")},
      {"llvm.nvvm.mma.m16n8k16.row.col.f32.f32", multiply<Nvidia<16>>("f16", "f16")},
      {"llvm.nvvm.mma.m16n8k8.row.col.f32.f32", multiply<Nvidia<8>>("f16", "f16")},
      {"llvm.amdgcn.mfma.f32.16x16x8bf16", multiply<Cdna<8>>("bf16", "bf16")},
      {"llvm.amdgcn.mfma.f32.16x16x16bf16.1k", multiply<Cdna<16>>("bf16", "bf16")},
      {"llvm.amdgcn.mfma.f32.16x16x16f16", multiply<Cdna<16>>("f16", "f16")},
      {"llvm.amdgcn.mfma.f32.16x16x32.bf16", multiply<Cdna<32>>("bf16", "bf16")},
      {"llvm.amdgcn.mfma.f32.16x16x32.f16", multiply<Cdna<32>>("f16", "f16")},
      {"llvm.amdgcn.mfma.i32.16x16x16i8", multiply<Cdna<16>>("s8", "s8")},
      {"llvm.amdgcn.mfma.i32.16x16x32.i8", multiply<Cdna<32>>("s8", "s8")},
      {"llvm.amdgcn.mfma.i32.16x16x64.i8", multiply<Cdna<64>>("s8", "s8")},
      {"llvm.amdgcn.wmma.f32.16x16x16.bf16.v8f32.v16i16", multiply<Rdna3>("bf16", "bf16")},
      {"llvm.amdgcn.wmma.f32.16x16x16.f16.v8f32.v16f16", multiply<Rdna3>("f16", "f16")},
      {"llvm.amdgcn.wmma.i32.16x16x16.iu8.v8i32.v4i32", multiplyByFlags<Rdna3>},
      {"llvm.amdgcn.wmma.f32.16x16x16.bf16.v8f32.v8i16", multiply<Rdna4>("bf16", "bf16")},
      {"llvm.amdgcn.wmma.f32.16x16x16.f16.v8f32.v8f16", multiply<Rdna4>("f16", "f16")},
      {"llvm.amdgcn.wmma.i32.16x16x16.iu8.v8i32.v2i32", multiplyByFlags<Rdna4>},
      {"llvm.amdgcn.fdot2", dot("f16", "f16")},
      {"llvm.amdgcn.fdot2.f32.bf16", dot("bf16", "bf16")},
      {"llvm.amdgcn.sdot4", dot("s8", "s8")},
      {"llvm.amdgcn.udot4", dot("u8", "u8")},
      {"llvm.amdgcn.sudot4", dotByFlags},
  };
  auto found = kModels.find(name);
  return found == kModels.end() ? findByPattern(std::string(name)) : found->second;
}

} // namespace fly::simulator
