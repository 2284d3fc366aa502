// Written from the PTX and AMD instruction set manuals, and sharing no code with the compiler.
#include "Intrinsics.h"

#include "Amx.h"
#include "Copies.h"
#include "Hazards.h"
#include "Matrices.h"
#include "Signals.h"
#include "Threads.h"

#include "llvm/ADT/APFloat.h"

#include <cmath>
#include <cstring>
#include <map>

namespace fly::simulator {
namespace {

uint32_t byteOf(uint32_t low, uint32_t high, uint32_t index) {
  return (uint64_t(high) << 32 | low) >> 8 * index & 0xFF;
}

uint32_t signOf(uint32_t byte) { return (byte & 0x80) != 0 ? 0xFF : 0; }

void nvidiaPermute(const uint32_t *in, uint32_t *out) {
  *out = 0;
  for (uint32_t slot = 0; slot < 4; ++slot) {
    uint32_t selector = in[2] >> 4 * slot, byte = byteOf(in[0], in[1], selector & 7);
    *out |= ((selector & 8) != 0 ? signOf(byte) : byte) << 8 * slot;
  }
}

void amdPermute(const uint32_t *in, uint32_t *out) {
  *out = 0;
  for (uint32_t slot = 0; slot < 4; ++slot) {
    uint32_t selector = in[2] >> 8 * slot & 0xFF, byte = selector == 12 ? 0 : 0xFF;
    if (selector < 8)
      byte = byteOf(in[1], in[0], selector);
    else if (selector < 12)
      byte = signOf(byteOf(in[1], in[0], 2 * (selector - 8) + 1));
    *out |= byte << 8 * slot;
  }
}

template <const llvm::fltSemantics &(*Semantics)()>
void roundPair(const uint32_t *in, uint32_t *out) {
  auto round = [](uint32_t bits) {
    llvm::APFloat value(llvm::bit_cast<float>(bits));
    bool inexact = false;
    value.convert(Semantics(), llvm::APFloat::rmNearestTiesToEven, &inexact);
    return static_cast<uint32_t>(value.bitcastToAPInt().getZExtValue());
  };
  *out = round(in[0]) << 16 | round(in[1]);
}

template <const llvm::fltSemantics &(*Semantics)()>
void fmaPair(const uint32_t *in, uint32_t *out) {
  *out = 0;
  for (uint32_t shift : {0, 16}) {
    auto half = [&](int operand) {
      return llvm::APFloat(Semantics(), llvm::APInt(16, in[operand] >> shift & 0xFFFF));
    };
    llvm::APFloat value = half(0);
    value.fusedMultiplyAdd(half(1), half(2), llvm::APFloat::rmNearestTiesToEven);
    *out |= value.bitcastToAPInt().getZExtValue() << shift;
  }
}

template <uint32_t Signs>
void addHalfPair(const uint32_t *in, uint32_t *out) {
  const uint32_t operands[] = {in[1], 0x3C003C00 | Signs, in[0]};
  fmaPair<llvm::APFloat::IEEEhalf>(operands, out);
}

template <uint32_t Table>
void nvidiaLogic(const uint32_t *in, uint32_t *out) {
  *out = 0;
  for (uint32_t bit = 0; bit < 32; ++bit) {
    uint32_t row = (in[0] >> bit & 1) << 2 | (in[1] >> bit & 1) << 1 | (in[2] >> bit & 1);
    *out |= (Table >> row & 1) << bit;
  }
}

void nvidiaButterfly(const uint32_t *in, uint32_t *out) {
  if (in[0] != ~0U || in[3] != 31)
    fault("only shuffles of a whole warp are modelled");
  shareInWave({in + 1, 1});
  *out = sharedBy((position().thread ^ in[2]) % 32)[0];
}

void nvidiaShuffle(const uint32_t *in, uint32_t *out) {
  shareInWave({in + 1, 1});
  *out = sharedBy(in[2] % 32)[0];
}

void amdBackwardPermute(const uint32_t *in, uint32_t *out) {
  shareInWave({in + 1, 1});
  *out = sharedBy(in[0] / 4 % waveSize())[0];
}

void amdSwizzle(const uint32_t *in, uint32_t *out) {
  if (in[1] >= 0x8000)
    fault("only swizzles by bit masks are modelled");
  shareInWave({in, 1});
  uint32_t lane = position().thread % waveSize();
  *out = sharedBy((lane & 32) | ((((lane & in[1]) | in[1] >> 5) ^ in[1] >> 10) & 31))[0];
}

void amdDataParallel(const uint32_t *in, uint32_t *out) {
  if (in[2] > 0xFF || in[3] != 0xF || in[4] != 0xF)
    fault("only DPP permutes within four lanes are modelled");
  shareInWave({in + 1, 1});
  uint32_t lane = position().thread % waveSize();
  *out = sharedBy((lane & ~3U) | (in[2] >> lane % 4 * 2 & 3))[0];
}

template <const llvm::fltSemantics &(*Semantics)()>
float floatAt(const uint32_t *words, uint32_t element) {
  uint32_t width = llvm::APFloat::getSizeInBits(Semantics()), code = 0;
  for (uint32_t bit = 0, from = element * width; bit < width; ++bit, ++from)
    code |= (words[from / 32] >> from % 32 & 1) << bit;
  return llvm::APFloat(Semantics(), llvm::APInt(width, code)).convertToFloat();
}

/// Only the exponent of a scale counts.
uint32_t scaled(float value, uint32_t scale) {
  return llvm::bit_cast<uint32_t>(std::ldexp(value, static_cast<int>(scale >> 23 & 0xFF) - 127));
}

template <const llvm::fltSemantics &(*Semantics)()>
void amdConvertBytes(const uint32_t *in, uint32_t *out) {
  for (uint32_t each : {0, 1})
    out[each] = llvm::bit_cast<uint32_t>(floatAt<Semantics>(in, (in[1] & 1) * 2 + each));
}

template <const llvm::fltSemantics &(*Semantics)()>
void nvidiaConvertBytes(const uint32_t *in, uint32_t *out) {
  uint32_t highFirst[] = {llvm::bit_cast<uint32_t>(floatAt<Semantics>(in, 1)),
                          llvm::bit_cast<uint32_t>(floatAt<Semantics>(in, 0))};
  roundPair<llvm::APFloat::IEEEhalf>(highFirst, out);
}

void amdConvertNibbles(const uint32_t *in, uint32_t *out) {
  for (uint32_t each : {0, 1})
    out[each] = scaled(floatAt<llvm::APFloat::Float4E2M1FN>(in, in[2] * 2 + each), in[1]);
}

template <const llvm::fltSemantics &(*Semantics)()>
void amdConvertSixes(const uint32_t *in, uint32_t *out) {
  for (uint32_t each = 0; each < 32; ++each)
    out[each] = scaled(floatAt<Semantics>(in, each), in[6]);
}

template <const llvm::fltSemantics &(*Semantics)()>
void roundLanes(const uint32_t *in, uint32_t *out) {
  uint32_t highFirst[] = {in[1], in[0]};
  roundPair<Semantics>(highFirst, out);
}

void fmaLanes(const uint32_t *in, uint32_t *out) {
  auto at = [&](uint32_t word) { return llvm::bit_cast<float>(in[word]); };
  for (uint32_t each : {0, 1})
    out[each] = llvm::bit_cast<uint32_t>(std::fma(at(each), at(2 + each), at(4 + each)));
}

void thread(const uint32_t *, uint32_t *out) { *out = position().thread; }
void blockX(const uint32_t *, uint32_t *out) { *out = position().blockX; }
void blockY(const uint32_t *, uint32_t *out) { *out = position().blockY; }
void barrier(const uint32_t *, uint32_t *) {
  waitForBlock();
  hazards::passBarrier();
  copies::passBarrier();
}
void countedBarrier(const uint32_t *in, uint32_t *) {
  waitForThreads(in[1]);
  hazards::passBarrier();
}
template <void (*Note)()>
void noting(const uint32_t *, uint32_t *) {
  Note();
}
void waitForGroups(const uint32_t *in, uint32_t *) {
  hazards::wait(*in);
  shareInWave({});
}

/// An address in shared memory counts by its low word. A pointer takes two.
uint64_t placeOf(uint32_t address) {
  return address -
         static_cast<uint32_t>(reinterpret_cast<uintptr_t>(hazards::sharedMemory().data()));
}
void initSignal(const uint32_t *in, uint32_t *) { signals::init(placeOf(in[0]), in[2]); }
void arriveAtSignal(const uint32_t *in, uint32_t *) { signals::arrive(placeOf(in[0]), 0); }
void expectBytes(const uint32_t *in, uint32_t *) { signals::arrive(placeOf(in[0]), in[2]); }
void waitForSignal(const uint32_t *in, uint32_t *) { signals::wait(placeOf(in[0]), in[1]); }
const void *pointerAt(const uint32_t *words) {
  const void *pointer = nullptr;
  std::memcpy(static_cast<void *>(&pointer), words, sizeof(pointer));
  return pointer;
}
void copyInBulk(const uint32_t *in, uint32_t *) {
  signals::copy(placeOf(in[0]), pointerAt(in + 4), in[6], placeOf(in[2]));
}
void nvidiaCopy(const uint32_t *in, uint32_t *) {
  copies::start(placeOf(in[0]), pointerAt(in + 2), in[4]);
}
void nvidiaWaitForCopies(const uint32_t *in, uint32_t *) {
  if (*in != 0)
    fault("only a wait for all copies is modelled");
  copies::wait();
}
/// Each lane's bytes land after those of the lane before it.
void amdCopy(const uint32_t *in, uint32_t *) {
  uint64_t lane = position().thread % waveSize();
  copies::start(placeOf(in[0]) + lane * in[4], pointerAt(in + 2), in[4]);
  copies::commit();
}
void amdWaitForCounts(const uint32_t *in, uint32_t *) {
  constexpr uint32_t kReadsLeft = 0xC00F;
  if ((*in & kReadsLeft) == 0)
    copies::wait();
}
void amdFirstLane(const uint32_t *in, uint32_t *out) {
  shareInWave({in, 1});
  *out = sharedBy(0)[0];
}

void nothing(const uint32_t *, uint32_t *) {}
void trap(const uint32_t *, uint32_t *) { fault("the kernel trapped"); }

} // namespace

Model findModel(std::string_view name) {
  static const std::map<std::string_view, Model> kModels = {
      {"llvm.trap", trap},
      {"__assertfail", trap},
      {"llvm.nvvm.read.ptx.sreg.tid.x", thread},
      {"llvm.nvvm.read.ptx.sreg.ctaid.x", blockX},
      {"llvm.nvvm.read.ptx.sreg.ctaid.y", blockY},
      {"llvm.nvvm.barrier.cta.sync.aligned.all", barrier},
      {"llvm.nvvm.barrier.cta.sync.aligned.count", countedBarrier},
      {"llvm.nvvm.setmaxnreg.inc.sync.aligned.u32", nothing},
      {"llvm.nvvm.setmaxnreg.dec.sync.aligned.u32", nothing},
      {"llvm.nvvm.shfl.sync.bfly.i32", nvidiaButterfly},
      {"llvm.nvvm.shfl.sync.idx.i32", nvidiaShuffle},
      {"llvm.nvvm.fence.proxy.async.shared_cta", noting<hazards::fenceProxy>},
      {"llvm.nvvm.wgmma.fence.sync.aligned", noting<hazards::fenceRegisters>},
      {"llvm.nvvm.wgmma.commit_group.sync.aligned", noting<hazards::commit>},
      {"llvm.nvvm.wgmma.wait_group.sync.aligned", waitForGroups},
      {"llvm.nvvm.griddepcontrol.wait", noting<hazards::awaitEarlier>},
      {"llvm.nvvm.griddepcontrol.launch.dependents", nothing},
      {"llvm.nvvm.mbarrier.init.shared", initSignal},
      {"llvm.nvvm.mbarrier.arrive.shared", arriveAtSignal},
      {"llvm.nvvm.mbarrier.arrive.expect.tx.scope.cta.space.cta", expectBytes},
      {"llvm.nvvm.cp.async.bulk.global.to.shared.cluster", copyInBulk},
      {"llvm.nvvm.cp.async.cg.shared.global.16", nvidiaCopy},
      {"llvm.nvvm.cp.async.commit.group", noting<copies::commit>},
      {"llvm.nvvm.cp.async.wait.group", nvidiaWaitForCopies},
      {"llvm.nvvm.prmt", nvidiaPermute},
      {"llvm.nvvm.ff2bf16x2.rn", roundPair<llvm::APFloat::BFloat>},
      {"llvm.nvvm.ff2f16x2.rn", roundPair<llvm::APFloat::IEEEhalf>},
      {"llvm.nvvm.e4m3x2.to.f16x2.rn", nvidiaConvertBytes<llvm::APFloat::Float8E4M3FN>},
      {"llvm.nvvm.e5m2x2.to.f16x2.rn", nvidiaConvertBytes<llvm::APFloat::Float8E5M2>},
      {"llvm.nvvm.fma.rn.bf16x2", fmaPair<llvm::APFloat::BFloat>},
      {"llvm.nvvm.fma.rn.f16x2", fmaPair<llvm::APFloat::IEEEhalf>},
      {"lop3.b32 $0, $1, $2, $3, 0x6A;", nvidiaLogic<0x6A>},
      {"llvm.amdgcn.workitem.id.x", thread},
      {"llvm.amdgcn.workgroup.id.x", blockX},
      {"llvm.amdgcn.workgroup.id.y", blockY},
      {"llvm.amdgcn.s.barrier", barrier},
      {"llvm.amdgcn.s.setprio", nothing},
      {"llvm.amdgcn.s.waitcnt", amdWaitForCounts},
      {"llvm.amdgcn.raw.ptr.buffer.load.lds", amdCopy},
      {"llvm.amdgcn.readfirstlane.i32", amdFirstLane},
      {"llvm.amdgcn.ds.bpermute", amdBackwardPermute},
      {"llvm.amdgcn.perm", amdPermute},
      {"llvm.amdgcn.ds.swizzle", amdSwizzle},
      {"llvm.amdgcn.update.dpp.i32", amdDataParallel},
      {"llvm.amdgcn.cvt.pk.f32.fp8", amdConvertBytes<llvm::APFloat::Float8E4M3FN>},
      {"llvm.amdgcn.cvt.pk.f32.bf8", amdConvertBytes<llvm::APFloat::Float8E5M2>},
      {"llvm.amdgcn.cvt.pk.f32.fp8 on gfx942", amdConvertBytes<llvm::APFloat::Float8E4M3FNUZ>},
      {"llvm.amdgcn.cvt.pk.f32.bf8 on gfx942", amdConvertBytes<llvm::APFloat::Float8E5M2FNUZ>},
      {"llvm.amdgcn.cvt.scalef32.pk.f32.fp4", amdConvertNibbles},
      {"llvm.amdgcn.cvt.scalef32.pk32.f32.fp6", amdConvertSixes<llvm::APFloat::Float6E2M3FN>},
      {"llvm.amdgcn.cvt.scalef32.pk32.f32.bf6", amdConvertSixes<llvm::APFloat::Float6E3M2FN>},
      {"llvm.vp.fadd.v2f16", addHalfPair<0>},
      {"llvm.vp.fsub.v2f16", addHalfPair<0x80008000>},
      {"llvm.vp.fma.v2f16", fmaPair<llvm::APFloat::IEEEhalf>},
      {"llvm.vp.fma.v2f32", fmaLanes},
      {"llvm.vp.fptrunc.v2f16.v2f32", roundLanes<llvm::APFloat::IEEEhalf>},
      {"llvm.vp.fptrunc.v2bf16.v2f32", roundLanes<llvm::APFloat::BFloat>},
      {"", nothing},
      {"round.bfloat", roundPair<llvm::APFloat::BFloat>},
  };
  if (name.find("mbarrier.try_wait.parity") != std::string_view::npos)
    return waitForSignal;
  if (name.starts_with("llvm.x86."))
    return findAmxModel(name);
  auto found = kModels.find(name);
  return found == kModels.end() ? findMatrixModel(name) : found->second;
}

} // namespace fly::simulator
