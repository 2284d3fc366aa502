// RUN: fly-torch-opt --split-input-file --graph-open-calls %s | FileCheck %s

// CHECK-LABEL: graph.func @main
// CHECK: node 1
// CHECK: {inner, opened, phase = 2
// CHECK: node 1
// CHECK: {opened, phase = 2
#cpu = #graph.layout<device = "cpu">
!b = !graph.tensor<uint8[s0, 16]>
!f = !graph.tensor<float32[s0, 16]>
graph.func @decode {
^bb0(%a: !b):
  %low = node 0 #cpu {
    %r = elementwise not %a : (!b) -> !b
    yield %r : !b
  } : !b
  %w = node 0 #cpu {
    %r = convert %low : (!b) -> !f
    yield %r : !f
  } : !f
  yield %w : !f
}
graph.func @main attributes {examples = array<i64: 8>} {
  %a = opaque 0 () {layout = #cpu, input} : () -> !b
  %w = call [1] #cpu @decode(%a) {phase = 2} : (!b) -> !f
  yield %w : !f
}

// -----

// An op that we cannot compute whole stays one op.
// CHECK-LABEL: graph.func @main
// CHECK-NOT: node
// CHECK: opaque 1
#cpu = #graph.layout<device = "cpu">
!b = !graph.tensor<uint8[s0, 16]>
!f = !graph.tensor<float32[s0, 16]>
graph.func @decode {
^bb0(%a: !b):
  %low = node 0 #cpu {
    %r = elementwise not %a : (!b) -> !b
    yield %r : !b
  } : !b
  %w = opaque 0 (%low) {layout = #cpu, fusible} : (!b) -> !f
  yield %w : !f
}
graph.func @main attributes {examples = array<i64: 8>} {
  %a = opaque 0 () {layout = #cpu, input} : () -> !b
  %w = call [1] #cpu @decode(%a) {phase = 2} : (!b) -> !f
  yield %w : !f
}
