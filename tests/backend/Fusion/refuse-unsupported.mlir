// RUN: fly-torch-opt --split-input-file --verify-diagnostics --graph-refuse-unsupported %s | FileCheck %s

// CHECK: node 3
// CHECK-NEXT: elementwise exp2_whole
// CHECK: node 4
// CHECK-NEXT: elementwise exp2 %
// CHECK: opaque 5{{.*}}reason = "fmod of float32 is not supported"
#cpu = #graph.layout<device = "cpu">
!b = !graph.tensor<uint8[s0, 16]>
!f = !graph.tensor<float32[s0, 16]>
graph.func @main attributes {examples = array<i64: 8>} {
  %a = opaque 0 () {layout = #cpu, input} : () -> !b
  %x = opaque 1 () {layout = #cpu, input} : () -> !f
  %whole = node 2 #cpu {
    %r = convert %a : (!b) -> !f
    yield %r : !f
  } : !f
  %exact = node 3 #cpu {
    %r = elementwise exp2 %whole : (!f) -> !f
    yield %r : !f
  } : !f
  %inexact = node 4 #cpu {
    %r = elementwise exp2 %x : (!f) -> !f
    yield %r : !f
  } : !f
  %rest = node 5 #cpu {
    %r = elementwise fmod %x, %x : (!f, !f) -> !f
    yield %r : !f
  } : !f
  yield %exact, %inexact, %rest : !f, !f, !f
}

// -----

// What eager refuses is an error.
#cpu = #graph.layout<device = "cpu">
graph.func @main attributes {examples = array<i64: 8>} {
  %a = opaque 0 () {layout = #cpu, input} : () -> !graph.tensor<uint32[4]>
  %b = opaque 1 () {layout = #cpu, input} : () -> !graph.tensor<int64[4]>
  // expected-error @+1 {{PyTorch does not promote uint32 with int64}}
  %c = node 2 #cpu {
    %r = elementwise add %a, %b : (!graph.tensor<uint32[4]>, !graph.tensor<int64[4]>) -> !graph.tensor<int64[4]>
    yield %r : !graph.tensor<int64[4]>
  } : !graph.tensor<int64[4]>
  yield %c : !graph.tensor<int64[4]>
}
