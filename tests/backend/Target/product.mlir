// One product at the tile level, and lowered, for each family of chips.
// RUN: fly-torch-opt %s --fly-tile-pipeline=chip=sm_90 | FileCheck %s --check-prefix=HOPPER-TILES
// RUN: fly-torch-opt %s --fly-tile-pipeline=chip=sm_80 | FileCheck %s --check-prefix=AMPERE-TILES
// RUN: fly-torch-opt %s --fly-tile-pipeline=chip=gfx942 | FileCheck %s --check-prefix=CDNA3-TILES
// RUN: fly-torch-opt %s --fly-tile-pipeline=chip=gfx950 | FileCheck %s --check-prefix=CDNA4-TILES
// RUN: fly-torch-opt %s --fly-tile-pipeline=chip=x86-64-v3 \
// RUN:   | FileCheck %s --check-prefix=CPU-TILES --implicit-check-not=fly.matrix
//
// DEFINE: %{lower} = fly-torch-opt %s --fly-tile-pipeline --fly-target-pipeline
// DEFINE: %{check} = FileCheck %s --implicit-check-not=fly. --implicit-check-not=arith.
// RUN: %{lower} --chip=sm_90 | %{check} --check-prefix=HOPPER
// RUN: %{lower} --chip=sm_80 | %{check} --check-prefix=AMPERE --implicit-check-not=wgmma
// RUN: %{lower} --chip=gfx942 | %{check} --check-prefix=CDNA3 --implicit-check-not=call_intrinsic
// RUN: %{lower} --chip=x86-64-v3 | %{check} --check-prefix=CPU

// HOPPER-TILES:      fly.kernel @product(%{{.*}}: !fly.ptr<bf16>, %{{.*}}: !fly.ptr<i8>, {{.*}} threads =
// HOPPER-TILES:      fly.shared
// HOPPER-TILES:      scf.for
// HOPPER-TILES:      fly.write {{.*}} !fly.ptr<ui8, shared>
// HOPPER-TILES:      fly.matrix_fence
// HOPPER-TILES:      fly.read {{.*}}early{{.*}} !fly.ptr<i8>
// HOPPER-TILES:      fly.barrier
// HOPPER-TILES:      fly.matrix_start "wgmma.m64k16.bf16"
// HOPPER-TILES:      fly.matrix_wait
// HOPPER-TILES:      fly.write {{.*}} !fly.ptr<f32>

// HOPPER:            nvvm.read.ptx.sreg.tid.x
// HOPPER:            nvvm.fence.proxy {kind = #nvvm.proxy_kind<async.shared>
// HOPPER:            nvvm.barrier0
// HOPPER:            nvvm.wgmma.fence.aligned
// HOPPER-NEXT:       llvm.inline_asm {{.*}}"wgmma.mma_async.sync.aligned.m64n{{[0-9]+}}k16.f32.bf16.bf16
// HOPPER-NEXT:       nvvm.wgmma.commit.group.sync.aligned
// HOPPER:            nvvm.wgmma.wait.group.sync.aligned 0

// AMPERE-TILES:      fly.matrix_step "mma.m16n8k16.bf16" {{.*}} : vector<4xi32>, vector<2xi32> -> vector<4xf32>
// AMPERE:            nvvm.mma.sync {{.*}}mma_type<bf16>{{.*}}shape<m = 16, n = 8, k = 16>

// CDNA3-TILES:       fly.await
// CDNA3-TILES:       scf.for
// CDNA3-TILES:       fly.barrier
// CDNA3-TILES:       fly.matrix_step "mfma.16x16x16.bf16" {{.*}} : vector<2xi32>, vector<2xi32> -> vector<4xf32>
// CDNA4-TILES:       fly.matrix_step "mfma.16x16x32.bf16" {{.*}} : vector<4xi32>, vector<4xi32> -> vector<4xf32>

// CDNA3:             mmra_tag<"amdgpu-synchronize-as":"local">
// CDNA3:             rocdl.workitem.id.x
// CDNA3:             llvm.fence syncscope("workgroup") release {llvm.mmra
// CDNA3-NEXT:        rocdl.s.barrier
// CDNA3-NEXT:        llvm.fence syncscope("workgroup") acquire {llvm.mmra
// CDNA3:             rocdl.mfma.f32.16x16x16bf16.1k {{.*}} (vector<4xi16>, vector<4xi16>, vector<4xf32>

// CPU-TILES:         fly.shared
// CPU-TILES:         fly.work_range
// CPU-TILES:         math.fma {{.*}} fastmath<contract> : vector<8xf32>
// CPU-TILES:         fly.write {{.*}} !fly.ptr<f32>

// CPU:               llvm.func @product(%{{.*}}: !llvm.ptr, %{{.*}}: i64, %{{.*}}: i64,
// CPU:               llvm.intr.fma{{.*}}fastmath<contract>} : {{.*}} -> vector<8xf32>

!activations = !fly.memref<bf16, (64, 4096):(4096, 1), align 16>
!codes = !fly.memref<i8, (14336, 4096):(4096, 1), align 16>
!outputs = !fly.memref<f32, (64, 14336):(14336, 1), align 16>

fly.kernel @product(%x: !activations, %codes: !codes, %out: !outputs) {
  %one = arith.constant 1 : index
  %m = arith.constant 64 : index
  %n = arith.constant 14336 : index
  %k = arith.constant 4096 : index
  fly.contract [%one, %m, %n, %k] for 64 lhs bf16 {
  ^bb0(%batch: index, %i: index, %term: index):
    %row = arith.muli %i, %k : index
    %at = arith.addi %row, %term : index
    %activation = fly.load %x[%at] : !activations
    fly.yield %activation : bf16
  } rhs bf16 {
  ^bb0(%batch: index, %j: index, %term: index):
    %row = arith.muli %j, %k : index
    %at = arith.addi %row, %term : index
    %code = fly.load %codes[%at] : !codes
    %real = arith.sitofp %code : i8 to f32
    %weight = arith.truncf %real : f32 to bf16
    fly.yield %weight : bf16
  } epilogue {
  ^bb0(%batch: index, %i: index, %j: index, %sum: f32):
    %row = arith.muli %i, %n : index
    %at = arith.addi %row, %j : index
    fly.store %sum, %out[%at] : !outputs
    fly.yield
  }
}
