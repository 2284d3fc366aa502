// Which lane and element hold an entry of a matrix instruction's A or B, and which entry of D a
// lane's register holds, as the chips' manuals have it. `bits` are those of an element.
#pragma once

#include "Threads.h"

namespace fly::simulator {

struct Holder {
  uint32_t lane, element;
};
struct Entry {
  uint32_t row, column;
};

/// A word holds neighbouring terms, and the next lane has the next word.
template <uint32_t Depth>
struct Nvidia {
  static constexpr uint32_t kDepth = Depth, kSums = 4, kTermsOfA = Depth / 2, kTermsOfB = Depth / 4;
  static Holder a(uint32_t i, uint32_t k, uint32_t bits) {
    uint32_t inWord = 32 / bits, word = k / inWord;
    return {i % 8 * 4 + word % 4, (word / 4 * 2 + i / 8) * inWord + k % inWord};
  }
  static Holder b(uint32_t j, uint32_t k, uint32_t bits) {
    uint32_t inWord = 32 / bits, word = k / inWord;
    return {j * 4 + word % 4, word / 4 * inWord + k % inWord};
  }
  static Entry d(uint32_t lane, uint32_t r) { return {lane / 4 + r / 2 * 8, lane % 4 * 2 + r % 2}; }
};

template <uint32_t Depth>
struct Cdna {
  static constexpr uint32_t kDepth = Depth, kSums = 4, kTermsOfA = Depth / 4, kTermsOfB = kTermsOfA;
  /// At most 16 bytes of neighbouring terms lie in one lane, unless they have six bits.
  static Holder a(uint32_t i, uint32_t k, uint32_t bits) {
    uint32_t run = bits == 8 && kTermsOfA > 16 ? 16 : kTermsOfA;
    return {k / run % 4 * 16 + i, k / run / 4 * run + k % run};
  }
  static Holder b(uint32_t j, uint32_t k, uint32_t bits) { return a(j, k, bits); }
  static Entry d(uint32_t lane, uint32_t r) { return {lane / 16 * 4 + r, lane % 16}; }
};

struct Rdna3 {
  static constexpr uint32_t kDepth = 16, kSums = 8, kTermsOfA = 16, kTermsOfB = 16;
  /// Both halves of the wave must bring the same operands, so each half uses the other's.
  static Holder a(uint32_t i, uint32_t k, uint32_t) { return {(~position().thread & 16) + i, k}; }
  static Holder b(uint32_t j, uint32_t k, uint32_t) { return {(position().thread & 16) + j, k}; }
  static Entry d(uint32_t lane, uint32_t r) { return {r * 2 + lane / 16, lane % 16}; }
};

struct Rdna4 {
  static constexpr uint32_t kDepth = 16, kSums = 8, kTermsOfA = 8, kTermsOfB = 8;
  static Holder a(uint32_t i, uint32_t k, uint32_t bits) {
    uint32_t run = 64 / bits;
    return {k / run % 2 * 16 + i, k / run / 2 * run + k % run};
  }
  static Holder b(uint32_t j, uint32_t k, uint32_t bits) { return a(j, k, bits); }
  static Entry d(uint32_t lane, uint32_t r) { return {lane / 16 * 8 + r, lane % 16}; }
};

} // namespace fly::simulator
