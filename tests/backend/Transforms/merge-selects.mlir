// RUN: fly-torch-opt %s --fly-merge-selects | FileCheck %s

!bytes = !fly.memref<ui8, (32):(1), align 16>
!reals = !fly.memref<f32, (64):(1), align 16>

// Two strided writes that fill a tensor become one conversion of a shifted nibble.
// CHECK-LABEL: @planes
// CHECK:       %[[SHIFT:.*]] = arith.select {{.*}}, %c4_i8, %c0_i8
// CHECK-NEXT:  %[[BITS:.*]] = arith.shrui {{.*}}, %[[SHIFT]]
// CHECK-NEXT:  %[[CODE:.*]] = arith.andi %[[BITS]], %c15_i8
// CHECK-NEXT:  %[[REAL:.*]] = arith.uitofp %[[CODE]]
// CHECK-NEXT:  fly.store %[[REAL]]
fly.kernel @planes(%in: !bytes, %out: !reals) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c64 = arith.constant 64 : index
  %four = arith.constant 4 : i8
  %mask = arith.constant 15 : i8
  %zero = arith.constant 0.0 : f32
  fly.map [%c64] {
  ^bb0(%i: index):
    %at = arith.divui %i, %c2 : index
    %plane = arith.remui %i, %c2 : index
    %byte = fly.load %in[%at] : !bytes
    %low = arith.andi %byte, %mask : i8
    %high = arith.shrui %byte, %four : i8
    %first = arith.uitofp %low : i8 to f32
    %second = arith.uitofp %high : i8 to f32
    %even = arith.cmpi eq, %plane, %c0 : index
    %odd = arith.cmpi eq, %plane, %c1 : index
    %once = arith.select %even, %first, %zero : f32
    %twice = arith.select %odd, %second, %once : f32
    fly.store %twice, %out[%i] : !reals
  }
}
