// The pipelines are their passes, and each pass reads what the one before printed.
// RUN: fly-torch-opt %s --chip=gfx942 --fly-kernel-pipeline --fly-tile-pipeline \
// RUN:   --fly-target-pipeline --dump-pass-pipeline 2>&1 | FileCheck %s --check-prefix=PASSES
// RUN: fly-torch-opt %s --fly-schedule=chip=sm_90 | fly-torch-opt --fly-merge-loads=chip=sm_90 \
// RUN:   | fly-torch-opt --fly-lower=chip=sm_90 | fly-torch-opt --fly-to-llvm \
// RUN:   | FileCheck %s --check-prefix=APART --implicit-check-not=arith.
// RUN: fly-torch-opt %s --chip=sm_90 --fly-kernel-pipeline --fly-tile-pipeline \
// RUN:   --fly-target-pipeline --mlir-print-debuginfo --mlir-print-local-scope \
// RUN:   | FileCheck %s --check-prefix=PLACE
// RUN: not fly-torch-opt %s --fly-schedule=chip=abacus 2>&1 | FileCheck %s --check-prefix=UNKNOWN
// RUN: not fly-torch-opt %s --fly-schedule --fly-simplify 2>&1 | FileCheck %s --check-prefix=LATE

// PASSES:  fly-simplify,{{[[:space:]]*}}fly-merge-selects,
// PASSES:  fly-share-statistics,{{[[:space:]]*}}fly-schedule{chip=gfx942},
// PASSES:  fly-merge-loads{chip=gfx942},{{[[:space:]]*}}fly-decode-idioms{chip=gfx942},
// PASSES:  fly-prefetch{chip=gfx942},{{[[:space:]]*}}fly-overlap-launches{chip=gfx942},
// PASSES:  fly-lower{chip=gfx942},{{[[:space:]]*}}fly-to-llvm
// APART:   nvvm.read.ptx.sreg.tid.x
// APART:   llvm.fmul
// PLACE:   llvm.fmul {{.*}} loc("model.py":12:4)
// UNKNOWN: error: unknown chip 'abacus'
// LATE:    error: 'fly.kernel' op is scheduled already

!reals = !fly.memref<f32, (4096):(1), align 16>

fly.kernel @squares(%in: !reals, %out: !reals) {
  %size = arith.constant 4096 : index
  fly.map [%size] {
  ^bb0(%i: index):
    %x = fly.load %in[%i] : !reals
    %square = arith.mulf %x, %x : f32 loc("model.py":12:4)
    fly.store %square, %out[%i] : !reals
  }
}
