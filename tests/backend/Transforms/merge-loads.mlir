// RUN: fly-torch-opt %s --chip=sm_90 --fly-merge-loads | FileCheck %s --check-prefixes=CHECK,ALIGNED
// RUN: fly-torch-opt %s --chip=gfx942 --fly-merge-loads | FileCheck %s --check-prefixes=CHECK,ANY

// Seven bytes from an even address: no read may go past the last, however convenient.
// CHECK-LABEL:     @ragged
// ALIGNED-COUNT-3: fly.read {{.*}} -> i16
// ANY:             fly.read {{.*}} + 0 {{.*}} -> i32
// ANY-NEXT:        fly.read {{.*}} + 4 {{.*}} -> i16
// CHECK-NEXT:      fly.read {{.*}} + 6 {{.*}} -> i8
// CHECK-NEXT:      fly.unpack
fly.kernel @ragged(%in: !fly.ptr<ui8>, %out: !fly.ptr<ui8>, %at: i64)
    attributes {work = affine_map<() -> (1)>} {
  %0 = fly.read_fields %in[%at] at [0, 12, 28, 44] width 12 align 2 : !fly.ptr<ui8>, i64 -> vector<4xi16>
  fly.write %0, %out[%at] + 0 align 1 : vector<4xi16>, !fly.ptr<ui8>, i64
}

// CHECK-LABEL: @shared_bytes
// CHECK-NEXT:  %[[WORDS:.*]] = fly.read {{.*}} -> vector<4xi32>
// CHECK-NEXT:  fly.unpack %[[WORDS]] at [0, 64]
// CHECK-NEXT:  fly.unpack %[[WORDS]] at [60, 124]
fly.kernel @shared_bytes(%in: !fly.ptr<ui8>, %out: !fly.ptr<ui8>, %at: i64)
    attributes {work = affine_map<() -> (1)>} {
  %0 = fly.read_fields %in[%at] at [0, 64] width 4 align 16 : !fly.ptr<ui8>, i64 -> vector<2xi8>
  %1 = fly.read_fields %in[%at] at [60, 124] width 4 align 16 : !fly.ptr<ui8>, i64 -> vector<2xi8>
  %2 = arith.addi %0, %1 : vector<2xi8>
  fly.write %2, %out[%at] + 0 align 1 : vector<2xi8>, !fly.ptr<ui8>, i64
}
