// RUN: fly-torch-opt --split-input-file --graph-fuse-maps %s | FileCheck %s

// Results that read the same tensor share a kernel. Float work stays with the framework.
// CHECK-LABEL: graph.kernel @kernel0
// CHECK-NOT: graph.kernel
// CHECK: launch @kernel0
// CHECK-SAME: replaces = array<i64: 2, 3>
// CHECK: node 4
#cpu = #graph.layout<device = "cpu">
!b = !graph.tensor<uint8[s0, 16]>
!f = !graph.tensor<float32[s0, 16]>
graph.func @main attributes {examples = array<i64: 8>} {
  %a = opaque 0 () {layout = #cpu, input} : () -> !b
  %x = opaque 1 () {layout = #cpu, input} : () -> !f
  %low = node 2 #cpu {
    %r = elementwise not %a : (!b) -> !b
    yield %r : !b
  } : !b
  %high = node 3 #cpu {
    %r = elementwise neg %a : (!b) -> !b
    yield %r : !b
  } : !b
  %y = node 4 #cpu {
    %r = elementwise neg %x : (!f) -> !f
    yield %r : !f
  } : !f
  yield %low, %high, %y : !b, !b, !f
}

// -----

// A reduction is stored before it is broadcast.
// CHECK-LABEL: graph.kernel @kernel0
// CHECK: reduce amax
// CHECK: graph.kernel @kernel1
// CHECK-NOT: reduce
// CHECK: elementwise sub
#cpu = #graph.layout<device = "cpu">
!b = !graph.tensor<uint8[s0, 16]>
!top = !graph.tensor<uint8[s0]>
!column = !graph.tensor<uint8[s0, 1]>
graph.func @main attributes {examples = array<i64: 8>} {
  %a = opaque 0 () {layout = #cpu, input} : () -> !b
  %top = node 1 #cpu {
    %r = reduce amax %a [1] : (!b) -> !top
    yield %r : !top
  } : !top
  %column = node 2 #cpu {
    %r = reshape %top : (!top) -> !column
    yield %r : !column
  } {view} : !column
  %rest = node 3 #cpu {
    %r = elementwise sub %column, %a : (!column, !b) -> !b
    yield %r : !b
  } : !b
  yield %rest : !b
}

// -----

// The backward pass decodes again, and shares no kernel with the forward pass.
// CHECK-LABEL: graph.kernel @kernel0
// CHECK: convert
// CHECK: graph.kernel @kernel1
// CHECK: convert
#cpu = #graph.layout<device = "cpu">
!b = !graph.tensor<uint8[s0, 16]>
!f = !graph.tensor<float32[s0, 16]>
graph.func @main attributes {examples = array<i64: 8>} {
  %a = opaque 0 () {layout = #cpu, input} : () -> !b
  %x = opaque 1 () {layout = #cpu, input} : () -> !f
  %g = opaque 2 () {layout = #cpu, input, gradient} : () -> !f
  %w = node 3 #cpu {
    %r = convert %a : (!b) -> !f
    yield %r : !f
  } : !f
  %y = node 4 #cpu {
    %r = elementwise mul %x, %w : (!f, !f) -> !f
    yield %r : !f
  } : !f
  %dx = node 5 #cpu {
    %r = elementwise mul %g, %w : (!f, !f) -> !f
    yield %r : !f
  } : !f
  yield %y, %dx : !f, !f
}
