// RUN: fly-torch-opt --split-input-file --graph-split-reductions --mlir-print-local-scope %s | FileCheck %s

// CHECK-LABEL: graph.func @long
// CHECK: reduce sum {{.*}}int64[2, 32, 8192]>) -> {{.*}}int64[2, 32]>
// CHECK: reduce sum {{.*}}int64[2, 32]>) -> {{.*}}int64[2]>
#cpu = #graph.layout<device = "cpu">
graph.func @long attributes {examples = array<i64>} {
  %a = opaque 0 () {layout = #cpu, input} : () -> !graph.tensor<uint8[2, 262144]>
  %s = node 1 #cpu {
    %r = reduce sum %a [1] : (!graph.tensor<uint8[2, 262144]>) -> !graph.tensor<int64[2]>
    yield %r : !graph.tensor<int64[2]>
  } : !graph.tensor<int64[2]>
  yield %s : !graph.tensor<int64[2]>
}

// -----

// A prime number of terms is padded with a value that cannot win.
// CHECK-LABEL: graph.func @prime
// CHECK: number 0 : i64
// CHECK: set_slice
// CHECK: reduce amax {{.*}}uint8[2, 17, 8192]>
// CHECK: gather
#cpu = #graph.layout<device = "cpu">
graph.func @prime attributes {examples = array<i64>} {
  %a = opaque 0 () {layout = #cpu, input} : () -> !graph.tensor<uint8[2, 131101]>
  %s = node 1 #cpu {
    %r = reduce argmax %a [1] : (!graph.tensor<uint8[2, 131101]>) -> !graph.tensor<int64[2]>
    yield %r : !graph.tensor<int64[2]>
  } : !graph.tensor<int64[2]>
  yield %s : !graph.tensor<int64[2]>
}

// -----

// CHECK-LABEL: graph.func @short
// CHECK: reduce sum
// CHECK-NOT: reduce
#cpu = #graph.layout<device = "cpu">
graph.func @short attributes {examples = array<i64>} {
  %a = opaque 0 () {layout = #cpu, input} : () -> !graph.tensor<uint8[2, 4096]>
  %s = node 1 #cpu {
    %r = reduce sum %a [1] : (!graph.tensor<uint8[2, 4096]>) -> !graph.tensor<int64[2]>
    yield %r : !graph.tensor<int64[2]>
  } : !graph.tensor<int64[2]>
  yield %s : !graph.tensor<int64[2]>
}
