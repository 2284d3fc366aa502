// RUN: fly-torch-opt %s --chip=gfx942 --fly-schedule --fly-merge-loads --fly-lower --fly-to-llvm \
// RUN:   | FileCheck %s --check-prefix=AMD --implicit-check-not=fly. --implicit-check-not=arith.
// RUN: fly-torch-opt %s --chip=sm_90 --fly-schedule --fly-merge-loads --fly-lower \
// RUN:   | FileCheck %s --check-prefix=NVIDIA --implicit-check-not=fly.
// RUN: not fly-torch-opt %s --fly-lower 2>&1 | FileCheck %s --check-prefix=EARLY

!row = !fly.memref<ui8, (4096):(1), align 16>
!one = !fly.memref<ui8, ():(), align 16>

// A wave of 64 takes six shuffles and a warp five; then the block meets.
// AMD-COUNT-2:    rocdl.update.dpp
// AMD-COUNT-3:    rocdl.ds_swizzle
// AMD:            rocdl.ds_bpermute
// AMD-NEXT:       llvm.trunc
// AMD:            rocdl.s.barrier
// NVIDIA-COUNT-5: nvvm.shfl.sync bfly
// NVIDIA-NOT:     shfl
// NVIDIA:         nvvm.barrier0
// EARLY:          must be scheduled first
fly.kernel @largest(%in: !row, %out: !one) {
  %c0 = arith.constant 0 : index
  %size = arith.constant 4096 : index
  fly.map [] {
    %largest = fly.reduce maxui [%size] {
    ^bb0(%i: index):
      %byte = fly.load %in[%i] : !row
      fly.yield %byte : i8
    } : i8
    fly.store %largest, %out[%c0] : !one
  }
}
