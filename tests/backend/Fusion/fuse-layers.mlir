// RUN: fly-torch-opt --split-input-file --graph-fuse-products --graph-fuse-glue %s | FileCheck %s

// Products of one input share a launch, and a norm of that input is worked out inside it.
// CHECK-LABEL: graph.kernel @kernel0
// CHECK-SAME: sections = array<i64: 1, 1>
// CHECK: reduce amax
// CHECK: %[[X:.*]] = elementwise sub
// CHECK-COUNT-2: product %[[X]],
// CHECK-NOT: graph.kernel
// CHECK: launch @kernel0
// CHECK-NEXT: yield
#cpu = #graph.layout<device = "cpu">
!x = !graph.tensor<float32[2, 64]>
!rows = !graph.tensor<float32[2]>
!column = !graph.tensor<float32[2, 1]>
!narrow = !graph.tensor<float32[2, 16]>
!wide = !graph.tensor<float32[2, 32]>
graph.func @main attributes {examples = array<i64>} {
  %x = opaque 0 () {layout = #cpu, input} : () -> !x
  %a = opaque 1 () {layout = #cpu, input} : () -> !graph.tensor<int8[64, 32]>
  %b = opaque 2 () {layout = #cpu, input} : () -> !graph.tensor<uint8[64, 16]>
  %top = node 3 #cpu {
    %m = reduce amax %x [1] : (!x) -> !rows
    %r = reshape %m : (!rows) -> !column
    yield %r : !column
  } : !column
  %lowered = node 4 #cpu {
    %r = elementwise sub %x, %top : (!x, !column) -> !x
    yield %r : !x
  } : !x
  %wa = node 5 #cpu {
    %r = convert %a : (!graph.tensor<int8[64, 32]>) -> !graph.tensor<float32[64, 32]>
    yield %r : !graph.tensor<float32[64, 32]>
  } : !graph.tensor<float32[64, 32]>
  %ya = node 6 #cpu {
    %r = product %lowered, %wa : (!x, !graph.tensor<float32[64, 32]>) -> !wide
    yield %r : !wide
  } : !wide
  %wb = node 7 #cpu {
    %r = convert %b : (!graph.tensor<uint8[64, 16]>) -> !graph.tensor<float32[64, 16]>
    yield %r : !graph.tensor<float32[64, 16]>
  } : !graph.tensor<float32[64, 16]>
  %yb = node 8 #cpu {
    %r = product %lowered, %wb : (!x, !graph.tensor<float32[64, 16]>) -> !narrow
    yield %r : !narrow
  } : !narrow
  yield %ya, %yb : !wide, !narrow
}

// -----

// What needs whole rows of a product is one kernel after it.
// CHECK-LABEL: graph.kernel @kernel0
// CHECK-NOT: reduce
// CHECK: graph.kernel @kernel1
// CHECK: reduce amax
// CHECK: elementwise sub
// CHECK: launch @kernel0
// CHECK-NEXT: launch @kernel1
// CHECK-NEXT: yield
#cpu = #graph.layout<device = "cpu">
!x = !graph.tensor<float32[2, 64]>
!codes = !graph.tensor<int8[64, 32]>
!w = !graph.tensor<float32[64, 32]>
!y = !graph.tensor<float32[2, 32]>
!rows = !graph.tensor<float32[2]>
!column = !graph.tensor<float32[2, 1]>
graph.func @main attributes {examples = array<i64>} {
  %x = opaque 0 () {layout = #cpu, input} : () -> !x
  %a = opaque 1 () {layout = #cpu, input} : () -> !codes
  %w = node 2 #cpu {
    %r = convert %a : (!codes) -> !w
    yield %r : !w
  } : !w
  %y = node 3 #cpu {
    %r = product %x, %w : (!x, !w) -> !y
    yield %r : !y
  } : !y
  %top = node 4 #cpu {
    %m = reduce amax %y [1] : (!y) -> !rows
    %r = reshape %m : (!rows) -> !column
    yield %r : !column
  } : !column
  %z = node 5 #cpu {
    %r = elementwise sub %y, %top : (!y, !column) -> !y
    yield %r : !y
  } : !y
  yield %z : !y
}
