// D = A * B + C for a whole wave. Each layout says which lane and element hold an entry of A or B,
// and which entry of D a lane's register holds, as the chips' manuals do.
#include "Matrices.h"

#include "Hazards.h"
#include "Threads.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <map>

namespace fly::simulator {
namespace {

struct Holder {
  uint32_t lane, element;
};
struct Entry {
  uint32_t row, column;
};

struct Nvidia {
  static constexpr uint32_t kDepth = 16, kWordsOfA = 4, kWordsOfB = 2, kSums = 4;
  static Holder a(uint32_t i, uint32_t k) {
    return {i % 8 * 4 + k % 8 / 2, k / 8 * 4 + i / 8 * 2 + k % 2};
  }
  static Holder b(uint32_t j, uint32_t k) { return {j * 4 + k % 8 / 2, k / 8 * 2 + k % 2}; }
  static Entry d(uint32_t lane, uint32_t r) { return {lane / 4 + r / 2 * 8, lane % 4 * 2 + r % 2}; }
};

struct Turing : Nvidia {
  static constexpr uint32_t kDepth = 8, kWordsOfA = 2, kWordsOfB = 1;
};

template <uint32_t Depth>
struct Cdna {
  static constexpr uint32_t kDepth = Depth, kWordsOfA = Depth / 8, kWordsOfB = kWordsOfA, kSums = 4;
  static Holder a(uint32_t i, uint32_t k) { return {k / (Depth / 4) * 16 + i, k % (Depth / 4)}; }
  static Holder b(uint32_t j, uint32_t k) { return a(j, k); }
  static Entry d(uint32_t lane, uint32_t r) { return {lane / 16 * 4 + r, lane % 16}; }
};

struct Rdna3 {
  static constexpr uint32_t kDepth = 16, kWordsOfA = 8, kWordsOfB = 8, kSums = 8;
  /// Both halves of the wave must bring the same operands, so each half uses the other's.
  static Holder a(uint32_t i, uint32_t k) { return {(~position().thread & 16) + i, k}; }
  static Holder b(uint32_t j, uint32_t k) { return {(position().thread & 16) + j, k}; }
  static Entry d(uint32_t lane, uint32_t r) { return {r * 2 + lane / 16, lane % 16}; }
};

struct Rdna4 {
  static constexpr uint32_t kDepth = 16, kWordsOfA = 4, kWordsOfB = 4, kSums = 8;
  static Holder a(uint32_t i, uint32_t k) { return {k / 4 % 2 * 16 + i, k / 8 * 4 + k % 4}; }
  static Holder b(uint32_t j, uint32_t k) { return a(j, k); }
  static Entry d(uint32_t lane, uint32_t r) { return {lane / 16 * 8 + r, lane % 16}; }
};

float fromBFloat(uint32_t bits) { return std::bit_cast<float>(bits << 16); }

float fromHalf(uint32_t bits) {
  int exponent = static_cast<int>(bits >> 10 & 31);
  auto mantissa = static_cast<float>(bits & 1023);
  float magnitude = exponent == 31  ? (mantissa == 0 ? INFINITY : NAN)
                    : exponent == 0 ? std::ldexp(mantissa, -24)
                                    : std::ldexp(mantissa + 1024, exponent - 25);
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

template <typename Layout, float (*Widen)(uint32_t)>
void multiply(const uint32_t *in, uint32_t *out) {
  constexpr uint32_t kOperandWords = Layout::kWordsOfA + Layout::kWordsOfB;
  shareInWave({in, kOperandWords});
  auto valueAt = [&](Holder holder, uint32_t firstWord) {
    uint32_t word = sharedBy(holder.lane)[firstWord + holder.element / 2];
    return Widen(word >> holder.element % 2 * 16 & 0xFFFF);
  };
  for (uint32_t r = 0; r < Layout::kSums; ++r) {
    auto [i, j] = Layout::d(position().thread % waveSize(), r);
    auto sum = std::bit_cast<float>(in[kOperandWords + r]);
    for (uint32_t k = 0; k < Layout::kDepth; ++k)
      sum += valueAt(Layout::a(i, k), 0) * valueAt(Layout::b(j, k), Layout::kWordsOfA);
    out[r] = std::bit_cast<uint32_t>(sum);
  }
}

/// One warp's quarter of a wgmma. B lies in matrices of 8 columns by 8 terms, with no swizzle.
template <uint32_t Columns, float (*Widen)(uint32_t)>
void multiplyInGroup(const uint32_t *in, uint32_t *out) {
  constexpr uint32_t kSums = Columns / 2, kAddressBits = 0x3FFFF, kFieldBits = 0x3FFF;
  shareInWave({in + kSums, 4});
  uint32_t low = in[kSums + 4], high = in[kSums + 5];
  if (high > kFieldBits)
    fault("only descriptors with no swizzle are modelled");
  std::span<char> sharedMemory = hazards::sharedMemory();
  size_t start = (low * 16 - reinterpret_cast<uintptr_t>(sharedMemory.data())) & kAddressBits;
  size_t nextTerms = (low >> 16 & kFieldBits) * 16, nextColumns = high * 16;
  // Each lane of the warp answers for some of the matrices.
  for (size_t matrix = position().thread % 32; matrix < Columns / 4; matrix += 32)
    hazards::readShared(start + matrix / 2 * nextColumns + matrix % 2 * nextTerms, 128);
  for (uint32_t r = 0; r < kSums; ++r) {
    auto [i, j] = Nvidia::d(position().thread % 32, r % 4);
    auto sum = std::bit_cast<float>(in[r]);
    for (uint32_t k = 0; k < Nvidia::kDepth; ++k) {
      size_t at = start + r / 4 * nextColumns + k / 8 * nextTerms + j * 16 + k % 8 * 2;
      if (at + 2 > sharedMemory.size())
        fault("a wgmma reads out of bounds");
      uint16_t activation = 0;
      std::memcpy(&activation, &sharedMemory[at], 2);
      auto [lane, element] = Nvidia::a(i, k);
      sum += Widen(sharedBy(lane)[element / 2] >> element % 2 * 16 & 0xFFFF) * Widen(activation);
    }
    out[r] = std::bit_cast<uint32_t>(sum);
  }
}

template <uint32_t Columns = 256>
Model findGroupModel(std::string_view text) {
  std::string name = "wgmma.mma_async.sync.aligned.m64n" + std::to_string(Columns) + "k16.f32.";
  if (text.find(name + "bf16.bf16") != std::string_view::npos)
    return multiplyInGroup<Columns, fromBFloat>;
  if (text.find(name + "f16.f16") != std::string_view::npos)
    return multiplyInGroup<Columns, fromHalf>;
  if constexpr (Columns > 8)
    return findGroupModel<Columns / 2>(text);
  return nullptr;
}

} // namespace

Model findMatrixModel(std::string_view name) {
  static const std::map<std::string_view, Model> kModels = {
      {"llvm.nvvm.mma.m16n8k16.row.col.bf16", multiply<Nvidia, fromBFloat>},
      {"llvm.nvvm.mma.m16n8k16.row.col.f32.f32", multiply<Nvidia, fromHalf>},
      {"llvm.nvvm.mma.m16n8k8.row.col.f32.f32", multiply<Turing, fromHalf>},
      {"llvm.amdgcn.mfma.f32.16x16x8bf16", multiply<Cdna<8>, fromBFloat>},
      {"llvm.amdgcn.mfma.f32.16x16x16bf16.1k", multiply<Cdna<16>, fromBFloat>},
      {"llvm.amdgcn.mfma.f32.16x16x16f16", multiply<Cdna<16>, fromHalf>},
      {"llvm.amdgcn.mfma.f32.16x16x32.bf16", multiply<Cdna<32>, fromBFloat>},
      {"llvm.amdgcn.mfma.f32.16x16x32.f16", multiply<Cdna<32>, fromHalf>},
      {"llvm.amdgcn.wmma.f32.16x16x16.bf16.v8f32.v16i16", multiply<Rdna3, fromBFloat>},
      {"llvm.amdgcn.wmma.f32.16x16x16.f16.v8f32.v16f16", multiply<Rdna3, fromHalf>},
      {"llvm.amdgcn.wmma.f32.16x16x16.bf16.v8f32.v8i16", multiply<Rdna4, fromBFloat>},
      {"llvm.amdgcn.wmma.f32.16x16x16.f16.v8f32.v8f16", multiply<Rdna4, fromHalf>},
  };
  auto found = kModels.find(name);
  return found == kModels.end() ? findGroupModel(name) : found->second;
}

} // namespace fly::simulator
