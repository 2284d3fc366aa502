// A chip lowers each of its matrix instructions, and refuses those of other chips.
// RUN: fly-torch-opt %s --fly-lower=chip=gfx950 | FileCheck %s
// RUN: not fly-torch-opt %s --fly-lower=chip=gfx942 2>&1 | FileCheck %s --check-prefix=OLDER

// CHECK: rocdl.mfma.f32.16x16x16f16 {{.*}} (vector<4xf16>, vector<4xf16>, vector<4xf32>
// CHECK: rocdl.mfma.f32.16x16x32.f16 {{.*}} (vector<8xf16>, vector<8xf16>, vector<4xf32>
// OLDER: gfx942 has no matrix instruction mfma.16x16x32.f16
fly.kernel @both(%p: !fly.ptr<f16>, %at: i64)
    attributes {work = affine_map<() -> (1)>, threads = 64 : i64} {
  %zeros = arith.constant dense<0.0> : vector<4xf32>
  %two = fly.read %p[%at] + 0 align 8 : !fly.ptr<f16>, i64 -> vector<2xi32>
  %four = fly.read %p[%at] + 0 align 16 : !fly.ptr<f16>, i64 -> vector<4xi32>
  %0 = fly.matrix_step "mfma.16x16x16.f16" %two, %two, %zeros
      : vector<2xi32>, vector<2xi32> -> vector<4xf32>
  %1 = fly.matrix_step "mfma.16x16x32.f16" %four, %four, %0
      : vector<4xi32>, vector<4xi32> -> vector<4xf32>
}
