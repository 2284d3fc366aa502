// RUN: fly-torch-opt %s --split-input-file --verify-diagnostics

fly.kernel @k(%out: !fly.memref<bf16, (1):(1), align 2>, %n: index) {
  %half = arith.constant 1.0 : bf16
  // expected-error @below {{cannot multiply 'bf16' by 'f16'}}
  fly.contract [%n, %n, %n, %n] for 1 lhs bf16 {
  ^bb0(%b: index, %i: index, %t: index):
    fly.yield %half : bf16
  } rhs f16 {
  ^bb0(%b: index, %i: index, %t: index):
    fly.yield %half : bf16
  } epilogue {
  ^bb0(%b: index, %i: index, %t: index, %sum: f32):
    fly.yield
  }
}

// -----

fly.kernel @k(%out: !fly.memref<bf16, (1):(1), align 2>, %n: index) {
  %half = arith.constant 1.0 : bf16
  // expected-error @below {{cannot multiply 'si8' by 'i8'}}
  fly.contract [%n, %n, %n, %n] for 1 lhs si8 {
  ^bb0(%b: index, %i: index, %t: index):
    fly.yield %half : bf16
  } rhs i8 {
  ^bb0(%b: index, %i: index, %t: index):
    fly.yield %half : bf16
  } epilogue {
  ^bb0(%b: index, %i: index, %t: index, %sum: f32):
    fly.yield
  }
}

// -----

fly.kernel @k(%out: !fly.memref<bf16, (1):(1), align 2>, %n: index) {
  %half = arith.constant 1.0 : bf16
  // expected-error @below {{needs the arguments ('index', 'index', 'index') in its lhs}}
  fly.contract [%n, %n, %n, %n] for 1 lhs bf16 {
  ^bb0(%t: index):
    fly.yield %half : bf16
  } rhs bf16 {
  ^bb0(%b: index, %i: index, %t: index):
    fly.yield %half : bf16
  } epilogue {
  ^bb0(%b: index, %i: index, %t: index, %sum: f32):
    fly.yield
  }
}

// -----

fly.kernel @k(%out: !fly.memref<bf16, (1):(1), align 2>, %n: index) {
  %half = arith.constant 1.0 : bf16
  // expected-error @below {{must yield 'f32' from its lhs}}
  fly.contract [%n, %n, %n, %n] for 1 lhs f32 {
  ^bb0(%b: index, %i: index, %t: index):
    fly.yield %half : bf16
  } rhs f32 {
  ^bb0(%b: index, %i: index, %t: index):
    fly.yield %half : bf16
  } epilogue {
  ^bb0(%b: index, %i: index, %t: index, %sum: f32):
    fly.yield
  }
}

// -----

fly.kernel @k(%out: !fly.memref<bf16, (1):(1), align 2>, %n: index) {
  %half = arith.constant 1.0 : bf16
  // expected-error @below {{must yield 'bf16' from its rhs}}
  fly.contract [%n, %n, %n, %n] for 1 lhs bf16 {
  ^bb0(%b: index, %i: index, %t: index):
    fly.yield %half : bf16
  } rhs bf16 {
  ^bb0(%b: index, %i: index, %t: index):
    fly.yield
  } epilogue {
  ^bb0(%b: index, %i: index, %t: index, %sum: f32):
    fly.yield
  }
}

// -----

fly.kernel @k(%out: !fly.memref<bf16, (1):(1), align 2>, %n: index) {
  %half = arith.constant 1.0 : bf16
  // expected-error @below {{must yield one activation from its lhs}}
  fly.contract [%n, %n, %n, %n] for 1 lhs bf16 {
  ^bb0(%b: index, %i: index, %t: index):
    fly.yield %half, %half : bf16, bf16
  } rhs bf16 {
  ^bb0(%b: index, %i: index, %t: index):
    fly.yield %half : bf16
  } epilogue {
  ^bb0(%b: index, %i: index, %t: index, %sum: f32):
    fly.yield
  }
}

// -----

fly.kernel @k(%out: !fly.memref<bf16, (1):(1), align 2>, %n: index) {
  %half = arith.constant 1.0 : bf16
  // expected-error @below {{stores in its rhs, which may run any number of times}}
  fly.contract [%n, %n, %n, %n] for 1 lhs bf16 {
  ^bb0(%b: index, %i: index, %t: index):
    fly.yield %half : bf16
  } rhs bf16 {
  ^bb0(%b: index, %i: index, %t: index):
    fly.store %half, %out[%t] : !fly.memref<bf16, (1):(1), align 2>
    fly.yield %half : bf16
  } epilogue {
  ^bb0(%b: index, %i: index, %t: index, %sum: f32):
    fly.yield
  }
}

// -----

fly.kernel @k(%out: !fly.memref<bf16, (1):(1), align 2>, %n: index) {
  %half = arith.constant 1.0 : bf16
  // expected-error @below {{needs the arguments ('index', 'index', 'index', 'f32', 'f32') in its epilogue}}
  fly.contract [%n, %n, %n, %n] for 1 lhs bf16 {
  ^bb0(%b: index, %i: index, %t: index):
    fly.yield %half : bf16
  } rhs bf16 {
  ^bb0(%b: index, %i: index, %t: index):
    fly.yield %half, %half : bf16, bf16
  } epilogue {
  ^bb0(%b: index, %i: index, %t: index, %sum: f32):
    fly.yield
  }
}

// -----

fly.kernel @k(%out: !fly.memref<bf16, (1):(1), align 2>, %n: index) {
  %half = arith.constant 1.0 : bf16
  // expected-error @below {{yields nothing from its epilogue}}
  fly.contract [%n, %n, %n, %n] for 1 lhs bf16 {
  ^bb0(%b: index, %i: index, %t: index):
    fly.yield %half : bf16
  } rhs bf16 {
  ^bb0(%b: index, %i: index, %t: index):
    fly.yield %half : bf16
  } epilogue {
  ^bb0(%b: index, %i: index, %t: index, %sum: f32):
    fly.yield %sum : f32
  }
}

// -----

fly.kernel @k(%out: !fly.memref<bf16, (1):(1), align 2>, %n: index) {
  %half = arith.constant 1.0 : bf16
  // expected-error @below {{must end its lhs in fly.yield}}
  fly.contract [%n, %n, %n, %n] for 1 lhs bf16 {
  ^bb0(%b: index, %i: index, %t: index):
    llvm.unreachable
  } rhs bf16 {
  ^bb0(%b: index, %i: index, %t: index):
    fly.yield %half : bf16
  } epilogue {
  ^bb0(%b: index, %i: index, %t: index, %sum: f32):
    fly.yield
  }
}

// -----

fly.kernel @k(%n: index, %x: i64) {
  // expected-error @below {{must end in a fly.yield of one value}}
  %0 = fly.reduce sum [%n] {
  ^bb0(%i: index):
    fly.yield %x, %x : i64, i64
  } : i64
}

// -----

fly.kernel @k(%n: index, %x: i64) {
  // expected-error @below {{cannot take the maxf of 'i64'}}
  %0 = fly.reduce maxf [%n] {
  ^bb0(%i: index):
    fly.yield %x : i64
  } : i64
}

// -----

fly.kernel @k(%n: index, %x: i64) {
  // expected-error @below {{must have a result of type 'i64'}}
  %0 = fly.reduce sum [%n] {
  ^bb0(%i: index):
    fly.yield %x : i64
  } : i32
}

// -----

fly.kernel @k(%n: index, %x: i64) {
  // expected-error @below {{needs one index argument for each extent}}
  %0 = fly.reduce sum [%n] {
  ^bb0(%i: index, %j: index):
    fly.yield %x : i64
  } : i64
}

// -----

// expected-error @below {{takes tensors, then index arguments, then i64 arguments}}
fly.kernel @k(%x: i64, %n: index) {}

// -----

// expected-error @below {{both loads and stores argument 0}}
fly.kernel @k(%a: !fly.memref<ui8, (s0):(1), align 1>, %n: index) {
  fly.map [%n] {
  ^bb0(%i: index):
    %x = fly.load %a[%i] : !fly.memref<ui8, (s0):(1), align 1>
    fly.store %x, %a[%i] : !fly.memref<ui8, (s0):(1), align 1>
  }
}

// -----

fly.kernel @k(%n: index) {
  %table = arith.constant dense<1> : vector<4xi8>
  // expected-error @below {{must give one table entry for each code}}
  %0 = fly.lookup %table[%n] : vector<4xi8>, index -> i16
}

// -----

fly.kernel @k(%out: !fly.memref<bf16, (1):(1), align 2>, %n: index) {
  %one = arith.constant 1.0 : f32
  // expected-error @below {{cannot attend in 'f64'}}
  fly.attend [%n, %n, %n, %n, %n] in %n for 1 of f64 query {
  ^bb0(%g: index, %i: index, %t: index):
    fly.yield %one : f32
  } key {
  ^bb0(%g: index, %i: index, %t: index):
    fly.yield %one : f32
  } score {
  ^bb0(%g: index, %i: index, %t: index, %dot: f32):
    fly.yield %dot : f32
  } value {
  ^bb0(%g: index, %i: index, %t: index):
    fly.yield %one : f32
  } epilogue {
  ^bb0(%g: index, %i: index, %t: index, %part: index, %sum: f32, %total: f32, %top: f32):
    fly.yield
  }
}

// -----

fly.kernel @k(%out: !fly.memref<bf16, (1):(1), align 2>, %n: index) {
  %one = arith.constant 1.0 : f16
  // expected-error @below {{must yield one value from each region but its epilogue}}
  fly.attend [%n, %n, %n, %n, %n] in %n for 1 of f16 query {
  ^bb0(%g: index, %i: index, %t: index):
    fly.yield %one : f16
  } key {
  ^bb0(%g: index, %i: index, %t: index):
    fly.yield %one : f16
  } score {
  ^bb0(%g: index, %i: index, %t: index, %dot: f32):
    fly.yield %dot, %dot : f32, f32
  } value {
  ^bb0(%g: index, %i: index, %t: index):
    fly.yield %one : f16
  } epilogue {
  ^bb0(%g: index, %i: index, %t: index, %part: index, %sum: f32, %total: f32, %top: f32):
    fly.yield
  }
}

// -----

fly.kernel @k(%staged: !fly.memref<bf16, (1):(1), align 16>, %n: index) {
  %one = arith.constant 1.0 : bf16
  // expected-error @below {{needs a panel and a workspace for a phase, with a tensor for each of its staging, sums and groups}}
  fly.contract [%n, %n, %n, %n] for 16 phase finish in %staged : !fly.memref<bf16, (1):(1), align 16>
      lhs bf16 {
  ^bb0(%b: index, %i: index, %t: index):
    fly.yield %one : bf16
  } rhs bf16 {
  ^bb0(%b: index, %i: index, %t: index):
    fly.yield %one : bf16
  } epilogue {
  ^bb0(%b: index, %i: index, %t: index, %sum: f32):
    fly.yield
  } {panel = 16 : i32, tile = 32 : i32}
}
