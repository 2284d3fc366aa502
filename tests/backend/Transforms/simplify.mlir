// RUN: fly-torch-opt %s --fly-simplify | FileCheck %s

!bytes = !fly.memref<ui8, (64):(1), align 16>

// A nibble is in range of 16 entries but not of 12, is never negative, and plus one is never zero.
// CHECK-LABEL: @nibble
// CHECK:       %[[CODE:.*]] = arith.extui
// CHECK-NEXT:  arith.index_cast %[[CODE]]
// CHECK-NEXT:  fly.check_index %[[CODE]] below %c12
// CHECK-NOT:   fly.check
// CHECK:       arith.divui
fly.kernel @nibble(%in: !bytes, %table: !bytes, %out: !bytes) {
  %c64 = arith.constant 64 : index
  %c16 = arith.constant 16 : index
  %c12 = arith.constant 12 : index
  %one = arith.constant 1 : i8
  %four = arith.constant 4 : i8
  fly.map [%c64] {
  ^bb0(%i: index):
    %byte = fly.load %in[%i] : !bytes
    %nibble = arith.shrui %byte, %four : i8
    %code = arith.extui %nibble : i8 to i64
    %safe = fly.check_index %code below %c16
    %unsafe = fly.check_index %code below %c12
    %a = fly.load %table[%safe] : !bytes
    %b = fly.load %table[%unsafe] : !bytes
    %sum = arith.addi %a, %b : i8
    %half = arith.shrui %sum, %one : i8
    %next = arith.addi %nibble, %one : i8
    %divisor = fly.check_divisor %next : i8
    %quotient = arith.divsi %half, %divisor : i8
    fly.store %quotient, %out[%i] : !bytes
  }
}
