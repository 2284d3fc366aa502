// Every AMD chip that the compiler knows is one row, and so is each family of instructions.
#pragma once

#include "Target/Conversion.h"

namespace fly::amd {

constexpr CodeFormat kBytes[] = {CodeFormat::Byte};
constexpr CodeFormat kFnuz[] = {CodeFormat::E4M3Fnuz, CodeFormat::E5M2Fnuz, CodeFormat::Byte};
constexpr CodeFormat kOcp[] = {CodeFormat::E4M3, CodeFormat::E5M2, CodeFormat::Byte};
constexpr CodeFormat kMicroscaling[] = {CodeFormat::E4M3, CodeFormat::E5M2, CodeFormat::E2M1,
                                        CodeFormat::E2M3, CodeFormat::E3M2, CodeFormat::Byte};

constexpr StringLiteral kMfma1[] = {"cdna", "cdna1", "early-cdna"},
                        kMfma2[] = {"cdna", "cdna2", "early-cdna"},
                        kMfma3[] = {"cdna", "cdna2", "cdna3"},
                        kMfma4[] = {"cdna", "cdna2", "cdna4"}, kWmma3[] = {"rdna3"},
                        kWmma4[] = {"rdna4"};

/// What `Machine` has no word for is explained here.
struct Family {
  unsigned waveSize = 64, simds = 4, wavesInSimd = 10, sharedKiB = 64;
  ArrayRef<StringLiteral> matrix = {};
  unsigned matrixTermsInCycle = 0, sharedBytesInCycle = 128, copyBytes = 0;
  ArrayRef<CodeFormat> conversions = kBytes;
  /// A chip that has a dot product of `f16` has one of bytes too.
  bool dotsHalves = true, dotsBFloats = false, dotsAnySigns = false;
  /// Whether one instruction multiplies and adds two `f32`, and whether one rounds two to 16 bits.
  bool computesFloatPairs = false, roundsPairs = false;
  /// Whether two instructions can be issued together.
  bool issuesTwo = false;
};

struct Chip {
  StringLiteral name;
  const Family &family;
  /// Of a compute unit.
  unsigned registerKiB;
  /// Of the largest common card. A device tells its own compute units.
  unsigned computeUnits;
  double gigahertz, gigabytesInSecond;
};

// clang-format off
constexpr Family kVega = {.dotsHalves = false};
constexpr Family kVega20 = {};
constexpr Family kCdna1 = {.matrix = kMfma1, .matrixTermsInCycle = 512, .copyBytes = 4};
constexpr Family kCdna2 = {.wavesInSimd = 8, .matrix = kMfma2, .matrixTermsInCycle = 512,
                           .copyBytes = 4, .computesFloatPairs = true};
constexpr Family kCdna3 = {.wavesInSimd = 8, .matrix = kMfma3, .matrixTermsInCycle = 1024,
                           .copyBytes = 4, .conversions = kFnuz, .computesFloatPairs = true};
constexpr Family kCdna4 = {.wavesInSimd = 8, .sharedKiB = 160, .matrix = kMfma4,
                           .matrixTermsInCycle = 2048, .sharedBytesInCycle = 256, .copyBytes = 16,
                           .conversions = kMicroscaling, .dotsBFloats = true,
                           .computesFloatPairs = true, .roundsPairs = true};
constexpr Family kRdna2 = {.waveSize = 32, .simds = 2, .wavesInSimd = 16};
constexpr Family kRdna3 = {.waveSize = 32, .simds = 2, .wavesInSimd = 16, .matrix = kWmma3,
                           .matrixTermsInCycle = 256, .dotsBFloats = true, .dotsAnySigns = true,
                           .issuesTwo = true};
constexpr Family kRdna4 = {.waveSize = 32, .simds = 2, .wavesInSimd = 16, .matrix = kWmma4,
                           .matrixTermsInCycle = 512, .conversions = kOcp, .dotsBFloats = true,
                           .dotsAnySigns = true, .issuesTwo = true};

constexpr Chip kChips[] = {
    {.name = "gfx900", .family = kVega, .registerKiB = 256,
     .computeUnits = 64, .gigahertz = 1.55, .gigabytesInSecond = 484},
    {.name = "gfx906", .family = kVega20, .registerKiB = 256,
     .computeUnits = 64, .gigahertz = 1.8, .gigabytesInSecond = 1024},
    {.name = "gfx908", .family = kCdna1, .registerKiB = 256,
     .computeUnits = 120, .gigahertz = 1.5, .gigabytesInSecond = 1229},
    {.name = "gfx90a", .family = kCdna2, .registerKiB = 512,
     .computeUnits = 104, .gigahertz = 1.7, .gigabytesInSecond = 1600},
    {.name = "gfx942", .family = kCdna3, .registerKiB = 512,
     .computeUnits = 304, .gigahertz = 2.1, .gigabytesInSecond = 5300},
    {.name = "gfx950", .family = kCdna4, .registerKiB = 512,
     .computeUnits = 256, .gigahertz = 2.4, .gigabytesInSecond = 8000},
    {.name = "gfx1030", .family = kRdna2, .registerKiB = 256,
     .computeUnits = 80, .gigahertz = 2.25, .gigabytesInSecond = 512},
    {.name = "gfx1100", .family = kRdna3, .registerKiB = 384,
     .computeUnits = 96, .gigahertz = 2.5, .gigabytesInSecond = 960},
    {.name = "gfx1101", .family = kRdna3, .registerKiB = 384,
     .computeUnits = 60, .gigahertz = 2.43, .gigabytesInSecond = 624},
    {.name = "gfx1102", .family = kRdna3, .registerKiB = 256,
     .computeUnits = 32, .gigahertz = 2.65, .gigabytesInSecond = 288},
    {.name = "gfx1103", .family = kRdna3, .registerKiB = 256,
     .computeUnits = 12, .gigahertz = 2.8, .gigabytesInSecond = 90},
    {.name = "gfx1150", .family = kRdna3, .registerKiB = 256,
     .computeUnits = 16, .gigahertz = 2.9, .gigabytesInSecond = 120},
    {.name = "gfx1151", .family = kRdna3, .registerKiB = 384,
     .computeUnits = 40, .gigahertz = 2.9, .gigabytesInSecond = 256},
    {.name = "gfx1152", .family = kRdna3, .registerKiB = 256,
     .computeUnits = 8, .gigahertz = 3.0, .gigabytesInSecond = 120},
    {.name = "gfx1153", .family = kRdna3, .registerKiB = 256,
     .computeUnits = 4, .gigahertz = 2.9, .gigabytesInSecond = 120},
    {.name = "gfx1200", .family = kRdna4, .registerKiB = 384,
     .computeUnits = 32, .gigahertz = 3.13, .gigabytesInSecond = 320},
    {.name = "gfx1201", .family = kRdna4, .registerKiB = 384,
     .computeUnits = 64, .gigahertz = 2.97, .gigabytesInSecond = 640},
};
// clang-format on

} // namespace fly::amd
