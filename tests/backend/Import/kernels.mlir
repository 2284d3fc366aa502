// RUN: fly-torch-opt --split-input-file --graph-import --mlir-print-debuginfo \
// RUN:   --mlir-print-local-scope %s | FileCheck %s

// A dtype becomes a storage type and an opcode, a view becomes an index, and each op keeps its line.
// CHECK-LABEL: fly.kernel
// CHECK-SAME: !fly.memref<ui8, (4, 8):(8, 1)
// CHECK: fly.map
// CHECK: arith.extui {{.*}} loc("model.py":7:0)
// CHECK: fly.store
!rows = !graph.tensor<uint8[4, 8]>
!columns = !graph.tensor<uint8[8, 4]>
!wide = !graph.tensor<int32[8, 4]>
graph.kernel @k on "cpu" attributes {orders = [array<i64: 0, 1>]} {
^bb0(%a: !rows):
  %0 = permute %a [1, 0] : (!rows) -> !columns
  %1 = convert %0 : (!columns) -> !wide loc("model.py":7:0)
  yield %1 : !wide
}

// -----

// Two products are one contract with two accumulators. Each rounds before the epilogue reads it.
// CHECK-LABEL: fly.kernel
// CHECK: fly.contract
// CHECK: rhs bf16
// CHECK: fly.yield %{{.*}}, %{{.*}} : bf16, bf16
// CHECK: epilogue
// CHECK-COUNT-2: arith.truncf
// CHECK: arith.mulf
!x = !graph.tensor<bfloat16[s0, 64]>
!codes = !graph.tensor<int8[64, 32]>
!w = !graph.tensor<bfloat16[64, 32]>
!y = !graph.tensor<bfloat16[s0, 32]>
graph.kernel @k on "cpu" attributes {orders = [array<i64: 0, 1>], symbols = 1} {
^bb0(%x: !x, %a: !codes, %b: !codes):
  %0 = convert %a : (!codes) -> !w
  %1 = convert %b : (!codes) -> !w
  %2 = product %x, %0 {weight = 1, weight_order = array<i64: 0, 1>} : (!x, !w) -> !y
  %3 = product %x, %1 {weight = 1, weight_order = array<i64: 0, 1>} : (!x, !w) -> !y
  %4 = elementwise mul %2, %3 : (!y, !y) -> !y
  yield %4 : !y
}
