// RUN: fly-torch-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{'si8' is no storage type}}
fly.kernel @signed_storage(%a: !fly.memref<si8, (4):(1), align 1>) {}

// -----

// expected-error @below {{SSA integers are signless}}
fly.kernel @unsigned_argument(%a: ui64) {}

// -----

fly.kernel @unsigned_vector() {
  // expected-error @below {{defines a value of type 'vector<4xui8>'}}
  %0 = ub.poison : vector<4xui8>
}

// -----

fly.kernel @signed_scalar() {
  // expected-error @below {{defines a value of type 'si32'}}
  %0 = ub.poison : si32
}

// -----

fly.kernel @bookkeeping(%a: i64) {
  // expected-error @below {{the sign belongs in the opcode}}
  %0 = builtin.unrealized_conversion_cast %a : i64 to f64
}

// -----

fly.kernel @wrong_value(%a: !fly.memref<ui8, (4):(1), align 1>, %n: index, %x: i64) {
  fly.map [%n] {
  ^bb0(%i: index):
    // expected-error @below {{the value has the SSA type of the storage}}
    "fly.store"(%x, %a, %i) : (i64, !fly.memref<ui8, (4):(1), align 1>, index) -> ()
  }
}

// -----

// expected-error @below {{has no index argument for s1}}
fly.kernel @missing_symbol(%a: !fly.memref<ui8, (s1):(1), align 1>, %n: index) {}
