// RUN: fly-torch-opt --split-input-file --verify-diagnostics %s

// expected-error @+1 {{'ui8' is no dtype}}
!t = !graph.tensor<ui8[4]>

// -----

// expected-error @+1 {{a size is negative}}
!t = !graph.tensor<uint8[-4]>

// -----

graph.kernel @k on "cpu" attributes {orders = [array<i64: 0>]} {
  // expected-error @+1 {{needs two hexadecimal digits for each byte}}
  %0 = constant "0102" : () -> !graph.tensor<int16[2]>
  yield %0 : !graph.tensor<int16[2]>
}

// -----

graph.kernel @k on "cpu" attributes {orders = [array<i64: 0, 1>]} {
  // expected-error @+1 {{must give a vector}}
  %0 = iota : () -> !graph.tensor<int64[2, 2]>
  yield %0 : !graph.tensor<int64[2, 2]>
}

// -----

graph.kernel @k on "cpu" attributes {orders = [array<i64: 0>]} {
^bb0(%a: !graph.tensor<uint8[4]>):
  // expected-error @+1 {{add takes 2 operands}}
  %0 = elementwise add %a : (!graph.tensor<uint8[4]>) -> !graph.tensor<uint8[4]>
  yield %0 : !graph.tensor<uint8[4]>
}

// -----

graph.kernel @k on "cpu" attributes {orders = [array<i64: 0>]} {
^bb0(%a: !graph.tensor<uint8[4]>, %b: !graph.tensor<uint8[3]>):
  // expected-error @+1 {{cannot broadcast}}
  %0 = elementwise add %a, %b : (!graph.tensor<uint8[4]>, !graph.tensor<uint8[3]>) -> !graph.tensor<uint8[4]>
  yield %0 : !graph.tensor<uint8[4]>
}

// -----

graph.kernel @k on "cpu" attributes {orders = [array<i64: 0>]} {
^bb0(%a: !graph.tensor<uint8[2, 4]>):
  // expected-error @+1 {{cannot broadcast}}
  %0 = convert %a : (!graph.tensor<uint8[2, 4]>) -> !graph.tensor<int8[4]>
  yield %0 : !graph.tensor<int8[4]>
}

// -----

graph.kernel @k on "cpu" attributes {orders = [array<i64: 0>]} {
^bb0(%a: !graph.tensor<uint8[4]>):
  // expected-error @+1 {{changes the number of elements}}
  %0 = reshape %a : (!graph.tensor<uint8[4]>) -> !graph.tensor<uint8[5]>
  yield %0 : !graph.tensor<uint8[5]>
}

// -----

graph.kernel @k on "cpu" attributes {orders = [array<i64: 0>]} {
^bb0(%a: !graph.tensor<uint8[4]>):
  // expected-error @+1 {{must give}}
  %0 = reshape %a : (!graph.tensor<uint8[4]>) -> !graph.tensor<int8[4]>
  yield %0 : !graph.tensor<int8[4]>
}

// -----

graph.kernel @k on "cpu" attributes {orders = [array<i64: 0, 1>]} {
^bb0(%a: !graph.tensor<uint8[4, 4]>):
  // expected-error @+1 {{names dimension 0 twice}}
  %0 = permute %a [0, 0] : (!graph.tensor<uint8[4, 4]>) -> !graph.tensor<uint8[4, 4]>
  yield %0 : !graph.tensor<uint8[4, 4]>
}

// -----

graph.kernel @k on "cpu" attributes {orders = [array<i64: 0, 1>]} {
^bb0(%a: !graph.tensor<uint8[4, 4]>):
  // expected-error @+1 {{must name every dimension}}
  %0 = permute %a [0] : (!graph.tensor<uint8[4, 4]>) -> !graph.tensor<uint8[4, 4]>
  yield %0 : !graph.tensor<uint8[4, 4]>
}

// -----

graph.kernel @k on "cpu" attributes {orders = [array<i64: 0>]} {
^bb0(%a: !graph.tensor<uint8[4]>):
  // expected-error @+1 {{reaches outside}}
  %0 = slice %a from <2> by <2> dim 0 : (!graph.tensor<uint8[4]>) -> !graph.tensor<uint8[2]>
  yield %0 : !graph.tensor<uint8[2]>
}

// -----

graph.kernel @k on "cpu" attributes {orders = [array<i64: 0>]} {
^bb0(%a: !graph.tensor<uint8[4]>):
  // expected-error @+1 {{needs a positive step}}
  %0 = slice %a from <0> by <0> dim 0 : (!graph.tensor<uint8[4]>) -> !graph.tensor<uint8[2]>
  yield %0 : !graph.tensor<uint8[2]>
}

// -----

graph.kernel @k on "cpu" attributes {orders = [array<i64: 0>]} {
^bb0(%a: !graph.tensor<uint8[4]>):
  // expected-error @+1 {{has no dimension 1}}
  %0 = flip %a [1] : (!graph.tensor<uint8[4]>) -> !graph.tensor<uint8[4]>
  yield %0 : !graph.tensor<uint8[4]>
}

// -----

graph.kernel @k on "cpu" attributes {orders = [array<i64: 0>]} {
^bb0(%a: !graph.tensor<uint8[4]>):
  // expected-error @+1 {{must give whole copies}}
  %0 = repeat %a : (!graph.tensor<uint8[4]>) -> !graph.tensor<uint8[6]>
  yield %0 : !graph.tensor<uint8[6]>
}

// -----

graph.kernel @k on "cpu" attributes {orders = [array<i64: 0, 1>]} {
^bb0(%a: !graph.tensor<uint8[8]>):
  // expected-error @+1 {{must give}}
  %0 = unfold %a by <2> dim 0 : (!graph.tensor<uint8[8]>) -> !graph.tensor<uint8[4, 4]>
  yield %0 : !graph.tensor<uint8[4, 4]>
}

// -----

graph.kernel @k on "cpu" attributes {orders = [array<i64: 0>]} {
^bb0(%a: !graph.tensor<uint8[4]>):
  // expected-error @+1 {{must keep the bytes of each row}}
  %0 = bitcast %a : (!graph.tensor<uint8[4]>) -> !graph.tensor<int16[4]>
  yield %0 : !graph.tensor<int16[4]>
}

// -----

graph.kernel @k on "cpu" attributes {orders = [array<i64: 0>]} {
^bb0(%a: !graph.tensor<uint8[4]>, %b: !graph.tensor<int8[4]>):
  // expected-error @+1 {{is no part of}}
  %0 = cat %a, %b dim 0 : (!graph.tensor<uint8[4]>, !graph.tensor<int8[4]>) -> !graph.tensor<uint8[8]>
  yield %0 : !graph.tensor<uint8[8]>
}

// -----

graph.kernel @k on "cpu" attributes {orders = [array<i64: 0>]} {
^bb0(%a: !graph.tensor<uint8[4]>, %b: !graph.tensor<uint8[2]>):
  // expected-error @+1 {{reaches outside}}
  %0 = set_slice %a, %b from <3> by <1> dim 0 : (!graph.tensor<uint8[4]>, !graph.tensor<uint8[2]>) -> !graph.tensor<uint8[4]>
  yield %0 : !graph.tensor<uint8[4]>
}

// -----

graph.kernel @k on "cpu" attributes {orders = [array<i64: 0>]} {
^bb0(%a: !graph.tensor<uint8[4]>, %b: !graph.tensor<float32[2]>):
  // expected-error @+1 {{needs integer indices}}
  %0 = index %a, %b dims [0] at 0 : (!graph.tensor<uint8[4]>, !graph.tensor<float32[2]>) -> !graph.tensor<uint8[2]>
  yield %0 : !graph.tensor<uint8[2]>
}

// -----

graph.kernel @k on "cpu" attributes {orders = [array<i64: 0>]} {
^bb0(%a: !graph.tensor<uint8[4, 4]>, %b: !graph.tensor<int64[2]>):
  // expected-error @+1 {{needs indices of its source's rank}}
  %0 = gather %a, %b dim 0 : (!graph.tensor<uint8[4, 4]>, !graph.tensor<int64[2]>) -> !graph.tensor<uint8[2]>
  yield %0 : !graph.tensor<uint8[2]>
}

// -----

graph.kernel @k on "cpu" attributes {orders = [array<i64>]} {
^bb0(%a: !graph.tensor<uint8[4, 4]>):
  // expected-error @+1 {{needs rising dimensions}}
  %0 = reduce sum %a [1, 0] : (!graph.tensor<uint8[4, 4]>) -> !graph.tensor<int64[]>
  yield %0 : !graph.tensor<int64[]>
}

// -----

graph.kernel @k on "cpu" attributes {orders = [array<i64: 0>]} {
^bb0(%a: !graph.tensor<uint8[4, 4]>):
  // expected-error @+1 {{must give positions as int64}}
  %0 = reduce argmax %a [1] : (!graph.tensor<uint8[4, 4]>) -> !graph.tensor<uint8[4]>
  yield %0 : !graph.tensor<uint8[4]>
}

// -----

graph.kernel @k on "cpu" attributes {orders = [array<i64: 0, 1>]} {
^bb0(%a: !graph.tensor<float32[2, 4]>, %b: !graph.tensor<float32[3, 2]>):
  // expected-error @+1 {{needs [m, k] and [k, n]}}
  %0 = product %a, %b : (!graph.tensor<float32[2, 4]>, !graph.tensor<float32[3, 2]>) -> !graph.tensor<float32[2, 2]>
  yield %0 : !graph.tensor<float32[2, 2]>
}

// -----

graph.kernel @k on "cpu" attributes {orders = [array<i64: 0, 1>]} {
^bb0(%a: !graph.tensor<float32[2, 4]>, %b: !graph.tensor<float16[4, 2]>):
  // expected-error @+1 {{needs operands of one dtype}}
  %0 = product %a, %b : (!graph.tensor<float32[2, 4]>, !graph.tensor<float16[4, 2]>) -> !graph.tensor<float32[2, 2]>
  yield %0 : !graph.tensor<float32[2, 2]>
}

// -----

graph.kernel @k on "cpu" attributes {orders = [array<i64: 0, 1>]} {
^bb0(%a: !graph.tensor<float16[2, 4]>, %b: !graph.tensor<float16[4, 2]>):
  // expected-error @+1 {{or that in float32}}
  %0 = product %a, %b : (!graph.tensor<float16[2, 4]>, !graph.tensor<float16[4, 2]>) -> !graph.tensor<bfloat16[2, 2]>
  yield %0 : !graph.tensor<bfloat16[2, 2]>
}

// -----

graph.kernel @k on "cpu" attributes {orders = [array<i64: 0, 1>]} {
^bb0(%a: !graph.tensor<float16[2, 4]>, %b: !graph.tensor<float16[4, 2]>):
  // expected-error @+1 {{needs a weight and a weight_order}}
  %0 = product %a, %b : (!graph.tensor<float16[2, 4]>, !graph.tensor<float16[4, 2]>) -> !graph.tensor<float16[2, 2]>
  yield %0 : !graph.tensor<float16[2, 2]>
}

// -----

!t = !graph.tensor<float32[2, 2]>
graph.kernel @k on "cpu" attributes {orders = [array<i64: 0, 1>]} {
^bb0(%a: !t, %b: !t):
  %0 = product %a, %b {weight = 1, weight_order = array<i64: 0, 1>} : (!t, !t) -> !t
  // expected-error @+1 {{cannot follow a product in its kernel}}
  %1 = product %0, %b {weight = 1, weight_order = array<i64: 0, 1>} : (!t, !t) -> !t
  yield %1 : !t
}

// -----

!t = !graph.tensor<uint8[2]>
// expected-error @+1 {{must have each result in one section}}
graph.kernel @k on "cpu" attributes {orders = [array<i64: 0>], sections = array<i64: 1, 1>} {
^bb0(%a: !t):
  yield %a : !t
}

// -----

!t = !graph.tensor<uint8[2]>
!i = !graph.tensor<int64[2]>
graph.kernel @k on "cpu" attributes {orders = [array<i64: 0>]} {
^bb0(%i: !i, %a: !t):
  // expected-error @+1 {{must be a result, and write an argument that nothing else reads}}
  %0 = put %a, %a, %i dims [0] at 0 : (!t, !t, !i) -> !t
  yield %0 : !t
}

// -----

!t = !graph.tensor<uint8[2]>
!i = !graph.tensor<int64[2]>
graph.kernel @k on "cpu" attributes {orders = [array<i64: 0>]} {
^bb0(%i: !i, %a: !t):
  // expected-error @+1 {{needs a piece of}}
  %0 = put %a, %i, %i dims [0] at 0 : (!t, !i, !i) -> !t
  yield %0 : !t
}

// -----

!t = !graph.tensor<float32[2, 2]>
graph.kernel @k on "cpu" attributes {orders = [array<i64: 0, 1>]} {
^bb0(%a: !t, %b: !t):
  %0 = product %a, %b {weight = 1, weight_order = array<i64: 0, 1>} : (!t, !t) -> !t
  // expected-error @+1 {{must share the activations of the kernel's first product}}
  %1 = product %b, %a {weight = 1, weight_order = array<i64: 0, 1>} : (!t, !t) -> !t
  yield %1 : !t
}

// -----

// expected-error @+1 {{must give tensors of one shape}}
graph.kernel @k on "cpu" attributes {orders = [array<i64: 0>, array<i64: 0>]} {
^bb0(%a: !graph.tensor<uint8[2]>, %b: !graph.tensor<uint8[3]>):
  yield %a, %b : !graph.tensor<uint8[2]>, !graph.tensor<uint8[3]>
}

// -----

// expected-error @+1 {{has only 1 size symbols}}
graph.kernel @k on "cpu" attributes {orders = [array<i64: 0>], symbols = 1} {
^bb0(%a: !graph.tensor<uint8[s1]>):
  yield %a : !graph.tensor<uint8[s1]>
}

// -----

// expected-error @+1 {{has a host scalar that is no 0-dim argument}}
graph.kernel @k on "cuda:0" attributes {orders = [array<i64: 0>], host_scalars = array<i64: 0>} {
^bb0(%a: !graph.tensor<uint8[2]>):
  yield %a : !graph.tensor<uint8[2]>
}

// -----

graph.func @main attributes {examples = array<i64>} {
  // expected-error @+1 {{must have a layout exactly if it gives a tensor}}
  %0 = opaque 0 () : () -> !graph.tensor<uint8[2]>
  yield
}

// -----

!t = !graph.tensor<uint8[2]>
graph.func @f {
^bb0(%a: !t):
  // expected-error @+1 {{must yield one value of its own}}
  %0 = node 0 #graph.layout<device = "cpu"> { yield %a : !t } : !t
  yield
}

// -----

!t = !graph.tensor<uint8[2]>
graph.func @f {
  // expected-error @+1 {{has a layout that does not fit}}
  %0 = node 0 #graph.layout<device = "cpu", order = [1, 0]> {
    %1 = empty : () -> !t
    yield %1 : !t
  } : !t
  yield
}

// -----

!t = !graph.tensor<uint8[2]>
graph.func @f {
  // expected-error @+1 {{must call an earlier function}}
  %0 = call [0] #graph.layout<device = "cpu"> @f() : () -> !t
  yield %0 : !t
}

// -----

!q = !graph.tensor<float16[1, 2, 4, 32]>
!k = !graph.tensor<float16[1, 2, 70, 32]>
!v = !graph.tensor<float16[1, 2, 71, 32]>
!r = !graph.tensor<float16[1, 2, 4, 32]>
graph.kernel @k on "cuda:0" attributes {orders = [array<i64: 0, 1, 2, 3>]} {
^bb0(%q: !q, %k: !k, %v: !v):
  // expected-error @+1 {{needs [b, h, m, k], [b, h, n, k] and [b, h, n, d]}}
  %0 = attention %q, %k, %v scale 1.0 : (!q, !k, !v) -> !r
  yield %0 : !r
}

// -----

!q = !graph.tensor<float16[1, 2, 4, 32]>
!k = !graph.tensor<bfloat16[1, 2, 70, 32]>
!v = !graph.tensor<float16[1, 2, 70, 32]>
!r = !graph.tensor<float16[1, 2, 4, 32]>
graph.kernel @k on "cuda:0" attributes {orders = [array<i64: 0, 1, 2, 3>]} {
^bb0(%q: !q, %k: !k, %v: !v):
  // expected-error @+1 {{needs operands of one float of 16 or 32 bits}}
  %0 = attention %q, %k, %v scale 1.0 : (!q, !k, !v) -> !r
  yield %0 : !r
}

// -----

!q = !graph.tensor<float16[1, 2, 4, 32]>
!k = !graph.tensor<float16[1, 2, 70, 32]>
!v = !graph.tensor<float16[1, 2, 70, 32]>
!m = !graph.tensor<float16[1, 2, 1, 70]>
!r = !graph.tensor<float16[1, 2, 4, 32]>
graph.kernel @k on "cuda:0" attributes {orders = [array<i64: 0, 1, 2, 3>]} {
^bb0(%q: !q, %k: !k, %v: !v, %m: !m):
  // expected-error @+1 {{needs a mask of [b, h, m, n]}}
  %0 = attention %q, %k, %v mask %m scale 1.0 : (!q, !k, !v, !m) -> !r
  yield %0 : !r
}

// -----

!q = !graph.tensor<float16[1, 2, 4, 32]>
!k = !graph.tensor<float16[1, 2, 70, 32]>
!v = !graph.tensor<float16[1, 2, 70, 32]>
!r = !graph.tensor<float16[1, 2, 4, 32]>
graph.kernel @k on "cuda:0" attributes {orders = [array<i64: 0, 1, 2, 3>]} {
^bb0(%q: !q, %k: !k, %v: !v):
  // expected-error @+1 {{must give three float32 figures for each part}}
  %0 = attention %q, %k, %v scale 1.0 {parts = 4} : (!q, !k, !v) -> !r
  yield %0 : !r
}

// -----

!q = !graph.tensor<float16[1, 2, 4, 32]>
!k = !graph.tensor<float16[1, 2, 70, 32]>
!v = !graph.tensor<float16[1, 2, 70, 32]>
!r = !graph.tensor<float16[1, 2, 4, 32]>
graph.kernel @k on "cuda:0" attributes {orders = [array<i64: 0, 1, 2, 3>]} {
^bb0(%q: !q, %k: !k, %v: !v):
  // expected-error @+1 {{must be its kernel's only result}}
  %0 = attention %q, %k, %v scale 1.0 : (!q, !k, !v) -> !r
  %1 = elementwise add %0, %q : (!r, !q) -> !r
  yield %1 : !r
}

// -----

!q = !graph.tensor<float16[1, 2, 4, 32]>
!k = !graph.tensor<float16[1, 2, 70, 32]>
graph.kernel @k on "cuda:0" attributes {orders = [array<i64: 0, 1, 2, 3>]} {
^bb0(%q: !q, %k: !k):
  // expected-error @+1 {{needs keeps of bool[b, h, m, n]}}
  %0 = attention %q, %k, %k keeps %q scale 1.0 : (!q, !k, !k, !q) -> !q
  yield %0 : !q
}

// -----

!q = !graph.tensor<float16[1, 2, 4, 32]>
!k = !graph.tensor<float16[1, 2, 70, 32]>
graph.kernel @k on "cuda:0" attributes {orders = [array<i64: 0, 1, 2, 3>]} {
^bb0(%q: !q, %k: !k):
  // expected-error @+1 {{needs sinks of [b, h, m]}}
  %0 = attention %q, %k, %k sinks %q scale 1.0 : (!q, !k, !k, !q) -> !q
  yield %0 : !q
}
