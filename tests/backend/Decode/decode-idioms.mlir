// RUN: fly-torch-opt %s --chip=sm_90 --fly-decode-idioms | FileCheck %s

// CHECK-LABEL: @evenly_spaced
// CHECK-NOT:   fly.lookup
// CHECK:       arith.subf
fly.kernel @evenly_spaced(%p: !fly.ptr<ui8>, %at: i64)
    attributes {work = affine_map<() -> (1)>} {
  %table = arith.constant dense<[-1.0, -0.5, 0.0, 0.5]> : vector<4xf32>
  %codes = fly.read %p[%at] + 0 align 1 : !fly.ptr<ui8>, i64 -> vector<4xi8>
  %0 = fly.lookup %table[%codes] : vector<4xf32>, vector<4xi8> -> vector<4xf32>
  %1 = arith.bitcast %0 : vector<4xf32> to vector<4xi32>
  fly.write %1, %p[%at] + 0 align 1 : vector<4xi32>, !fly.ptr<ui8>, i64
}

// CHECK-LABEL: @small_float
// CHECK-NOT:   fly.lookup
// CHECK:       arith.shli
// CHECK:       arith.mulf
fly.kernel @small_float(%p: !fly.ptr<ui8>, %at: i64)
    attributes {work = affine_map<() -> (1)>} {
  %table = arith.constant dense<[0.0, 1.0, 2.0, 4.0, -0.0, -1.0, -2.0, -4.0]> : vector<8xf32>
  %codes = fly.read %p[%at] + 0 align 1 : !fly.ptr<ui8>, i64 -> vector<4xi8>
  %0 = fly.lookup %table[%codes] : vector<8xf32>, vector<4xi8> -> vector<4xf32>
  %1 = arith.bitcast %0 : vector<4xf32> to vector<4xi32>
  fly.write %1, %p[%at] + 0 align 1 : vector<4xi32>, !fly.ptr<ui8>, i64
}

// The same but for the sign of one zero.
// CHECK-LABEL: @near_miss
// CHECK:       fly.lookup
fly.kernel @near_miss(%p: !fly.ptr<ui8>, %at: i64)
    attributes {work = affine_map<() -> (1)>} {
  %table = arith.constant dense<[0.0, 1.0, 2.0, 4.0, 0.0, -1.0, -2.0, -4.0]> : vector<8xf32>
  %codes = fly.read %p[%at] + 0 align 1 : !fly.ptr<ui8>, i64 -> vector<4xi8>
  %0 = fly.lookup %table[%codes] : vector<8xf32>, vector<4xi8> -> vector<4xf32>
  %1 = arith.bitcast %0 : vector<4xf32> to vector<4xi32>
  fly.write %1, %p[%at] + 0 align 1 : vector<4xi32>, !fly.ptr<ui8>, i64
}

// CHECK-LABEL: @signed
// CHECK-NOT:   fly.lookup
// CHECK:       arith.xori
// CHECK:       arith.subf
fly.kernel @signed(%p: !fly.ptr<ui8>, %at: i64)
    attributes {work = affine_map<() -> (1)>} {
  %table = arith.constant dense<[0.0, 1.0, 2.0, 3.0, -4.0, -3.0, -2.0, -1.0]> : vector<8xf32>
  %codes = fly.read %p[%at] + 0 align 1 : !fly.ptr<ui8>, i64 -> vector<4xi8>
  %0 = fly.lookup %table[%codes] : vector<8xf32>, vector<4xi8> -> vector<4xf32>
  %1 = arith.bitcast %0 : vector<4xf32> to vector<4xi32>
  fly.write %1, %p[%at] + 0 align 1 : vector<4xi32>, !fly.ptr<ui8>, i64
}
