// A CPU takes four rows at a time, and asks for those that lie two groups ahead, up to the last row.
// RUN: fly-torch-opt %s --fly-tile-pipeline=chip=x86-64-v4 | FileCheck %s

// CHECK:      %[[FIRST:.*]] = arith.muli %{{.*}}, %c4_i32
// CHECK-NEXT: %[[AHEAD:.*]] = arith.addi %[[FIRST]], %c8_i32
// CHECK-NEXT: %[[ROW:.*]] = arith.minui %[[AHEAD]], %c63_i32
// CHECK-NEXT: %[[START:.*]] = arith.muli %[[ROW]], %c1024_i32
// CHECK:      %[[SHARE:.*]] = arith.addi %[[START]],
// CHECK-NEXT: fly.prefetch %arg1[%[[SHARE]]] + 0

!activations = !fly.memref<f32, (1, 1024):(1024, 1), align 16>
!codes = !fly.memref<ui8, (64, 1024):(1024, 1), align 16>
!outputs = !fly.memref<f32, (1, 64):(64, 1), align 16>

fly.kernel @product(%x: !activations, %codes: !codes, %out: !outputs) {
  %one = arith.constant 1 : index
  %n = arith.constant 64 : index
  %k = arith.constant 1024 : index
  fly.contract [%one, %one, %n, %k] for 1 lhs f32 {
  ^bb0(%batch: index, %i: index, %term: index):
    %activation = fly.load %x[%term] : !activations
    fly.yield %activation : f32
  } rhs f32 {
  ^bb0(%batch: index, %j: index, %term: index):
    %row = arith.muli %j, %k : index
    %at = arith.addi %row, %term : index
    %code = fly.load %codes[%at] : !codes
    %weight = arith.uitofp %code : i8 to f32
    fly.yield %weight : f32
  } epilogue {
  ^bb0(%batch: index, %i: index, %j: index, %sum: f32):
    fly.store %sum, %out[%j] : !outputs
    fly.yield
  }
}
