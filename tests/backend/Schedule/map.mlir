// RUN: fly-torch-opt %s --chip=gfx942 --fly-schedule | FileCheck %s --check-prefixes=CHECK,GPU
// RUN: fly-torch-opt %s --chip=x86-64-v4 --fly-schedule | FileCheck %s --check-prefixes=CHECK,CPU

!bytes = !fly.memref<ui8, (4096):(1), align 16>
!scales = !fly.memref<f32, (256):(1), align 16>
!halves = !fly.memref<bf16, (8192):(1), align 16>

// The select is gone, the nibbles are one field, and the 16 products are made once for 32 lanes.
// CHECK:     fly.kernel @scaled(%{{.*}}: !fly.ptr<ui8>, %{{.*}}: !fly.ptr<f32>,
// CHECK-NOT: arith.select
// CHECK:     arith.mulf {{.*}} : vector<16xf32>
// CHECK:     %[[CODES:.*]] = fly.read_fields {{.*}} at [0, 4, 8, 12, {{.*}}, 124] width 4 align 16
// CHECK:     fly.lookup %{{.*}}[%[[CODES]]] : vector<16xi16>, vector<32xi8> -> vector<32xi16>
// GPU:       fly.barrier
// GPU:       fly.write {{.*}} align 16 : vector<4xi32>, !fly.ptr<bf16>
// CPU:       fly.write {{.*}} : vector<32xi16>, !fly.ptr<bf16>
fly.kernel @scaled(%in: !bytes, %scales: !scales, %out: !halves) {
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %c32 = arith.constant 32 : index
  %size = arith.constant 8192 : index
  %four = arith.constant 4 : i8
  %mask = arith.constant 15 : i8
  fly.map [%size] {
  ^bb0(%i: index):
    %at = arith.divui %i, %c2 : index
    %plane = arith.remui %i, %c2 : index
    %group = arith.divui %i, %c32 : index
    %byte = fly.load %in[%at] : !bytes
    %low = arith.andi %byte, %mask : i8
    %high = arith.shrui %byte, %four : i8
    %even = arith.cmpi eq, %plane, %c0 : index
    %code = arith.select %even, %low, %high : i8
    %real = arith.uitofp %code : i8 to f32
    %scale = fly.load %scales[%group] : !scales
    %product = arith.mulf %real, %scale : f32
    %rounded = arith.truncf %product : f32 to bf16
    fly.store %rounded, %out[%i] : !halves
  }
}
