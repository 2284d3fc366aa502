// RUN: fly-torch-opt %s | fly-torch-opt --mlir-print-op-generic | FileCheck %s

// Storage spells the sign, and what is loaded from it has none.
fly.kernel @widths(%a: !fly.memref<i1, ():(), align 1>, %b: !fly.memref<ui8, ():(), align 1>,
                   %c: !fly.memref<ui16, ():(), align 2>, %d: !fly.memref<ui32, ():(), align 4>,
                   %e: !fly.memref<ui64, ():(), align 8>, %f: !fly.memref<i8, ():(), align 1>,
                   %g: !fly.memref<f8E4M3FN, (s0 * 2, 3):(3, 1), align 16>, %n: index) {
  // CHECK: "fly.load"{{.*}}memref<i1,{{.*}} -> i1
  %0 = fly.load %a[%n] : !fly.memref<i1, ():(), align 1>
  // CHECK: "fly.load"{{.*}}memref<ui8,{{.*}} -> i8
  %1 = fly.load %b[%n] : !fly.memref<ui8, ():(), align 1>
  // CHECK: "fly.load"{{.*}}memref<ui16,{{.*}} -> i16
  %2 = fly.load %c[%n] : !fly.memref<ui16, ():(), align 2>
  // CHECK: "fly.load"{{.*}}memref<ui32,{{.*}} -> i32
  %3 = fly.load %d[%n] : !fly.memref<ui32, ():(), align 4>
  // CHECK: "fly.load"{{.*}}memref<ui64,{{.*}} -> i64
  %4 = fly.load %e[%n] : !fly.memref<ui64, ():(), align 8>
  // CHECK: "fly.load"{{.*}}memref<i8,{{.*}} -> i8
  %5 = fly.load %f[%n] : !fly.memref<i8, ():(), align 1>
  // CHECK: "fly.load"{{.*}}memref<f8E4M3FN, (s0 * 2, 3):(3, 1), align 16>{{.*}} -> i8
  %6 = fly.load %g[%n] : !fly.memref<f8E4M3FN, (s0 * 2, 3):(3, 1), align 16>
}
