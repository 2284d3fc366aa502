// RUN: fly-torch-opt --split-input-file --graph-raise-products --mlir-print-local-scope %s | FileCheck %s

// The cast to float32 is exact, so the product takes the 16-bit weights.
// CHECK-LABEL: graph.func @deep
// CHECK: product {{.*}} {weight = 1{{.*}}bfloat16[s0, 64]>, {{.*}}bfloat16[64, 32]>) -> {{.*}}float32[s0, 32]>
// CHECK-NOT: reduce
#cpu = #graph.layout<device = "cpu">
!f = !graph.tensor<float32[s0, 32]>
graph.func @deep attributes {examples = array<i64: 8>} {
  %x = opaque 0 () {layout = #cpu, input} : () -> !graph.tensor<bfloat16[s0, 1, 64]>
  %codes = opaque 1 () {layout = #cpu, input} : () -> !graph.tensor<int8[32, 64]>
  %w = node 2 #cpu {
    %r = convert %codes : (!graph.tensor<int8[32, 64]>) -> !graph.tensor<bfloat16[32, 64]>
    yield %r : !graph.tensor<bfloat16[32, 64]>
  } : !graph.tensor<bfloat16[32, 64]>
  %wide = node 3 #cpu {
    %r = convert %w : (!graph.tensor<bfloat16[32, 64]>) -> !graph.tensor<float32[32, 64]>
    yield %r : !graph.tensor<float32[32, 64]>
  } : !graph.tensor<float32[32, 64]>
  %terms = node 4 #cpu {
    %r = elementwise mul %wide, %x : (!graph.tensor<float32[32, 64]>, !graph.tensor<bfloat16[s0, 1, 64]>) -> !graph.tensor<float32[s0, 32, 64]>
    yield %r : !graph.tensor<float32[s0, 32, 64]>
  } : !graph.tensor<float32[s0, 32, 64]>
  %y = node 5 #cpu {
    %r = reduce sum %terms [2] : (!graph.tensor<float32[s0, 32, 64]>) -> !f
    yield %r : !f
  } : !f
  yield %y : !f
}

// -----

// CHECK-LABEL: graph.func @shallow
// CHECK-NOT: product
// CHECK: reduce sum
#cpu = #graph.layout<device = "cpu">
!f = !graph.tensor<float32[s0, 32]>
graph.func @shallow attributes {examples = array<i64: 8>} {
  %x = opaque 0 () {layout = #cpu, input} : () -> !graph.tensor<bfloat16[s0, 1, 4]>
  %codes = opaque 1 () {layout = #cpu, input} : () -> !graph.tensor<int8[32, 4]>
  %w = node 2 #cpu {
    %r = convert %codes : (!graph.tensor<int8[32, 4]>) -> !graph.tensor<bfloat16[32, 4]>
    yield %r : !graph.tensor<bfloat16[32, 4]>
  } : !graph.tensor<bfloat16[32, 4]>
  %wide = node 3 #cpu {
    %r = convert %w : (!graph.tensor<bfloat16[32, 4]>) -> !graph.tensor<float32[32, 4]>
    yield %r : !graph.tensor<float32[32, 4]>
  } : !graph.tensor<float32[32, 4]>
  %terms = node 4 #cpu {
    %r = elementwise mul %wide, %x : (!graph.tensor<float32[32, 4]>, !graph.tensor<bfloat16[s0, 1, 4]>) -> !graph.tensor<float32[s0, 32, 4]>
    yield %r : !graph.tensor<float32[s0, 32, 4]>
  } : !graph.tensor<float32[s0, 32, 4]>
  %y = node 5 #cpu {
    %r = reduce sum %terms [2] : (!graph.tensor<float32[s0, 32, 4]>) -> !f
    yield %r : !f
  } : !f
  yield %y : !f
}
