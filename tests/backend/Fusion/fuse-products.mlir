// RUN: fly-torch-opt --split-input-file --graph-fuse-products %s | FileCheck %s

// Products of one activation share a kernel, with their decodes and what combines them.
// CHECK-LABEL: graph.kernel @kernel0
// CHECK: %[[A:.*]] = product %[[X:arg[0-9]]], %{{.*}} {weight = 1
// CHECK: %[[B:.*]] = product %[[X]], %{{.*}} {weight = 1
// CHECK: elementwise mul %[[A]], %[[B]]
// CHECK: launch @kernel0
// CHECK-SAME: replaces = array<i64: 7>
// CHECK-NEXT: yield
#cpu = #graph.layout<device = "cpu">
!x = !graph.tensor<bfloat16[s0, 64]>
!codes = !graph.tensor<int8[64, 32]>
!w = !graph.tensor<bfloat16[64, 32]>
!y = !graph.tensor<bfloat16[s0, 32]>
graph.func @main attributes {examples = array<i64: 8>} {
  %x = opaque 0 () {layout = #cpu, input} : () -> !x
  %a = opaque 1 () {layout = #cpu, input} : () -> !codes
  %wa = node 2 #cpu {
    %r = convert %a : (!codes) -> !w
    yield %r : !w
  } : !w
  %ya = node 3 #cpu {
    %r = product %x, %wa : (!x, !w) -> !y
    yield %r : !y
  } : !y
  %b = opaque 4 () {layout = #cpu, input} : () -> !codes
  %wb = node 5 #cpu {
    %r = convert %b : (!codes) -> !w
    yield %r : !w
  } : !w
  %yb = node 6 #cpu {
    %r = product %x, %wb : (!x, !w) -> !y
    yield %r : !y
  } : !y
  %z = node 7 #cpu {
    %r = elementwise mul %ya, %yb : (!y, !y) -> !y
    yield %r : !y
  } : !y
  yield %z : !y
}

// -----

// A product that a later op reads is stored as well.
// CHECK-LABEL: graph.kernel @kernel0
// CHECK-NOT: graph.kernel
// CHECK: launch @kernel0
// CHECK-SAME: replaces = array<i64: 7, 3>
#cpu = #graph.layout<device = "cpu">
!x = !graph.tensor<bfloat16[s0, 64]>
!codes = !graph.tensor<int8[64, 32]>
!w = !graph.tensor<bfloat16[64, 32]>
!y = !graph.tensor<bfloat16[s0, 32]>
graph.func @main attributes {examples = array<i64: 8>} {
  %x = opaque 0 () {layout = #cpu, input} : () -> !x
  %a = opaque 1 () {layout = #cpu, input} : () -> !codes
  %wa = node 2 #cpu {
    %r = convert %a : (!codes) -> !w
    yield %r : !w
  } : !w
  %ya = node 3 #cpu {
    %r = product %x, %wa : (!x, !w) -> !y
    yield %r : !y
  } : !y
  %b = opaque 4 () {layout = #cpu, input} : () -> !codes
  %wb = node 5 #cpu {
    %r = convert %b : (!codes) -> !w
    yield %r : !w
  } : !w
  %yb = node 6 #cpu {
    %r = product %x, %wb : (!x, !w) -> !y
    yield %r : !y
  } : !y
  %z = node 7 #cpu {
    %r = elementwise mul %ya, %yb : (!y, !y) -> !y
    yield %r : !y
  } : !y
  %later = opaque 8 (%ya) {layout = #cpu, fusible} : (!y) -> !y
  yield %z, %later : !y, !y
}

// -----

// A checkpoint repeats one of these, and not the other.
// CHECK-LABEL: graph.kernel @kernel0
// CHECK: graph.kernel @kernel1
// CHECK: node 7
#cpu = #graph.layout<device = "cpu">
!x = !graph.tensor<bfloat16[s0, 64]>
!codes = !graph.tensor<int8[64, 32]>
!w = !graph.tensor<bfloat16[64, 32]>
!y = !graph.tensor<bfloat16[s0, 32]>
graph.func @main attributes {examples = array<i64: 8>} {
  %x = opaque 0 () {layout = #cpu, input} : () -> !x
  %a = opaque 1 () {layout = #cpu, input} : () -> !codes
  %wa = node 2 #cpu {
    %r = convert %a : (!codes) -> !w
    yield %r : !w
  } : !w
  %ya = node 3 #cpu {
    %r = product %x, %wa : (!x, !w) -> !y
    yield %r : !y
  } : !y
  %b = opaque 4 () {layout = #cpu, input} : () -> !codes
  %wb = node 5 #cpu {
    %r = convert %b : (!codes) -> !w
    yield %r : !w
  } : !w
  %yb = node 6 #cpu {
    %r = product %x, %wb : (!x, !w) -> !y
    yield %r : !y
  } {phase = 1} : !y
  %z = node 7 #cpu {
    %r = elementwise mul %ya, %yb : (!y, !y) -> !y
    yield %r : !y
  } : !y
  yield %z : !y
}

// -----

// Widening would double the bytes that are written, and the op after it can do that for nothing.
// CHECK-LABEL: graph.kernel @kernel0
// CHECK: product
// CHECK-NEXT: yield
// CHECK: node 4
#cpu = #graph.layout<device = "cpu">
!x = !graph.tensor<bfloat16[s0, 64]>
!codes = !graph.tensor<int8[64, 32]>
!w = !graph.tensor<bfloat16[64, 32]>
!y = !graph.tensor<bfloat16[s0, 32]>
!f = !graph.tensor<float32[s0, 32]>
graph.func @main attributes {examples = array<i64: 8>} {
  %x = opaque 0 () {layout = #cpu, input} : () -> !x
  %a = opaque 1 () {layout = #cpu, input} : () -> !codes
  %wa = node 2 #cpu {
    %r = convert %a : (!codes) -> !w
    yield %r : !w
  } : !w
  %ya = node 3 #cpu {
    %r = product %x, %wa : (!x, !w) -> !y
    yield %r : !y
  } : !y
  %z = node 4 #cpu {
    %r = convert %ya : (!y) -> !f
    yield %r : !f
  } : !f
  %s = opaque 5 (%z) {layout = #cpu, fusible} : (!f) -> !f
  yield %s : !f
}

// -----

// CHECK-LABEL: graph.func @plain
// CHECK: reason = "neither matrix is decoded from packed data"
#cpu = #graph.layout<device = "cpu">
!x = !graph.tensor<bfloat16[s0, 64]>
!w = !graph.tensor<bfloat16[64, 32]>
!y = !graph.tensor<bfloat16[s0, 32]>
graph.func @plain attributes {examples = array<i64: 8>} {
  %x = opaque 0 () {layout = #cpu, input} : () -> !x
  %w = opaque 1 () {layout = #cpu, input} : () -> !w
  %y = node 2 #cpu {
    %r = product %x, %w : (!x, !w) -> !y
    yield %r : !y
  } : !y
  yield %y : !y
}
