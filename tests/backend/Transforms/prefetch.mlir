// RUN: fly-torch-opt %s --chip=sm_90 --fly-prefetch | FileCheck %s

// The first turn's read comes before the loop, and each later one before the barrier of the turn
// before. A read whose address is itself read stays where it is, and an invariant one leaves.
// CHECK-LABEL: @ahead
// CHECK:       fly.read %{{.*}} + 64 align 4 {fly.first_turn}
// CHECK:       %[[FIRST:.*]] = fly.read %{{.*}} + 0 align 4 {early, fly.first_turn}
// CHECK:       scf.for {{.*}} %[[FETCHED:[a-z0-9]*]] = %[[FIRST]])
// CHECK:       fly.read %{{.*}} + 0 align 4 {early}
// CHECK:       fly.barrier
// CHECK:       fly.read %{{.*}}[%[[FETCHED]]] + 8 align 4 :
fly.kernel @ahead(%in: !fly.ptr<i32>, %out: !fly.ptr<i32>)
    attributes {work = affine_map<() -> (1)>, threads = 128 : i64} {
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %turns = arith.constant 9 : i32
  %total = scf.for %turn = %zero to %turns step %one iter_args(%sum = %zero) -> i32 : i32 {
    fly.barrier
    %fixed = fly.read %in[%zero] + 64 align 4 : !fly.ptr<i32>, i32 -> i32
    %place = fly.read %in[%turn] + 0 align 4 : !fly.ptr<i32>, i32 -> i32
    %value = fly.read %in[%place] + 8 align 4 : !fly.ptr<i32>, i32 -> i32
    %term = arith.muli %value, %fixed : i32
    %next = arith.addi %sum, %term : i32
    scf.yield %next : i32
  } {fly.prefetch}
  fly.write %total, %out[%zero] + 0 align 4 : i32, !fly.ptr<i32>, i32
}
