// RUN: fly-torch-opt %s --split-input-file --verify-diagnostics

fly.kernel @unscheduled() {
  // expected-error @below {{is of the tile level, so it needs a scheduled kernel}}
  %0 = fly.thread_id
}

// -----

fly.kernel @scheduled() attributes {work = affine_map<() -> (1)>} {
  // expected-error @below {{is of the kernel level, so it cannot be in a scheduled kernel}}
  fly.map [] {
  ^bb0:
  }
}

// -----

fly.kernel @barrier_on_a_cpu() attributes {work = affine_map<() -> (1)>} {
  // expected-error @below {{is for a GPU, but its kernel has no threads}}
  fly.barrier
}

// -----

fly.kernel @range_on_a_gpu() attributes {work = affine_map<() -> (1)>, threads = 128 : i64} {
  // expected-error @below {{is for a CPU, but its kernel has threads}}
  %0:2 = fly.work_range
}

// -----

fly.kernel @prefetch_on_a_gpu(%p: !fly.ptr<ui8>, %at: i64)
    attributes {work = affine_map<() -> (1)>, threads = 128 : i64} {
  // expected-error @below {{is for a CPU, but its kernel has threads}}
  fly.prefetch %p[%at] + 0 : !fly.ptr<ui8>, i64
}

// -----

fly.kernel @few_positions(%p: !fly.ptr<ui8>, %at: i64) attributes {work = affine_map<() -> (1)>} {
  // expected-error @below {{needs one position for each lane}}
  %0 = fly.read_fields %p[%at] at [0] width 4 align 1 : !fly.ptr<ui8>, i64 -> vector<2xi8>
}

// -----

fly.kernel @wide_field(%p: !fly.ptr<ui8>, %at: i64) attributes {work = affine_map<() -> (1)>} {
  // expected-error @below {{cannot hold 9 bits in 'i8'}}
  %0 = fly.read_fields %p[%at] at [0] width 9 align 1 : !fly.ptr<ui8>, i64 -> i8
}

// -----

fly.kernel @odd_fields(%p: !fly.ptr<ui8>, %at: i64) attributes {work = affine_map<() -> (1)>} {
  // expected-error @below {{has alignment 0, which is no power of two}}
  %0 = fly.read_fields %p[%at] at [0] width 4 align 0 : !fly.ptr<ui8>, i64 -> i8
}

// -----

fly.kernel @field_outside() attributes {work = affine_map<() -> (1)>} {
  %w = ub.poison : i32
  // expected-error @below {{has a field at 30, outside its pieces}}
  %0 = fly.unpack %w at [0, 30] width 4 : i32 -> vector<2xi8>
}

// -----

fly.kernel @long_piece(%at: i64) attributes {work = affine_map<() -> (1)>} {
  // expected-error @below {{cannot take a piece of 'i64'}}
  %0 = fly.unpack %at at [0] width 4 : i64 -> i8
}

// -----

fly.kernel @short_row() attributes {work = affine_map<() -> (1)>} {
  %row = ub.poison : i8
  // expected-error @below {{cannot take 'vector<2xi8>' as a row of 'tensor<2x4xi8>'}}
  %0 = fly.table_row %row of dense<0> : tensor<2x4xi8> -> vector<2xi8>
}

// -----

fly.kernel @odd_alignment(%p: !fly.ptr<ui8>, %at: i64) attributes {work = affine_map<() -> (1)>} {
  // expected-error @below {{has alignment 3, which is no power of two}}
  %0 = fly.read %p[%at] + 0 align 3 : !fly.ptr<ui8>, i64 -> i32
}

// -----

fly.kernel @part_of_a_byte(%p: !fly.ptr<ui8>, %at: i64) attributes {work = affine_map<() -> (1)>} {
  %bit = ub.poison : i1
  // expected-error @below {{moves whole bytes, not 'i1'}}
  fly.write %bit, %p[%at] + 0 align 1 : i1, !fly.ptr<ui8>, i64
}

// -----

!shared = !fly.ptr<ui8, shared>
fly.kernel @early_shared(%at: i64) attributes {work = affine_map<() -> (1)>, threads = 128 : i64} {
  %s = fly.shared 4096 : !shared
  // expected-error @below {{can be early or once only from device memory}}
  %0 = fly.read %s[%at] + 0 align 4 {early} : !shared, i64 -> i32
}

// -----

fly.kernel @not_shared() attributes {work = affine_map<() -> (1)>, threads = 128 : i64} {
  // expected-error @below {{must give a pointer to shared memory}}
  %0 = fly.shared 16 : !fly.ptr<ui8>
}

// -----

!shared = !fly.ptr<ui8, shared>
fly.kernel @no_bytes() attributes {work = affine_map<() -> (1)>, threads = 128 : i64} {
  // expected-error @below {{whose value is positive}}
  %0 = fly.shared 0 : !shared
}

// -----

!shared = !fly.ptr<ui8, shared>
fly.kernel @two_shared() attributes {work = affine_map<() -> (1)>} {
  // expected-error @below {{must be the only one in a CPU's kernel}}
  %s = fly.shared 4096 : !shared
  %other = fly.shared 16 : !shared
}

// -----

fly.kernel @far_shuffle() attributes {work = affine_map<() -> (1)>, threads = 128 : i64} {
  %w = ub.poison : i32
  // expected-error @below {{needs a mask from 1 to 63}}
  %0 = fly.shuffle_xor %w, 64
}

// -----

fly.kernel @wide_fma() attributes {work = affine_map<() -> (1)>, threads = 128 : i64} {
  %w = ub.poison : i32
  // expected-error @below {{works on pairs of f16 or bf16, not of 'f32'}}
  %0 = fly.fma_pair %w, %w, %w of f32
}

// -----

fly.kernel @integer_dot() attributes {work = affine_map<() -> (1)>, threads = 128 : i64} {
  %w = ub.poison : i32
  %sum = ub.poison : f32
  // expected-error @below {{works on pairs of f16 or bf16, not of 'i16'}}
  %0 = fly.dot_pair %w, %w, %sum of i16
}

// -----

fly.kernel @unknown_row() attributes {work = affine_map<() -> (1)>, threads = 128 : i64} {
  %w = ub.poison : vector<2xi32>
  %a = ub.poison : vector<2xi32>
  %sums = ub.poison : vector<4xf32>
  // expected-error @below {{names no matrix instruction: "mfma"}}
  %0 = fly.matrix_step "mfma" %w, %a, %sums : vector<2xi32>, vector<2xi32> -> vector<4xf32>
}

// -----

fly.kernel @step_of_a_group() attributes {work = affine_map<() -> (1)>, threads = 128 : i64} {
  %w = ub.poison : vector<2xi32>
  %a = ub.poison : vector<2xi32>
  %sums = ub.poison : vector<4xf32>
  // expected-error @below {{cannot run wgmma.m64k16.f16, which takes a fly.matrix_start}}
  %0 = fly.matrix_step "wgmma.m64k16.f16" %w, %a, %sums : vector<2xi32>, vector<2xi32> -> vector<4xf32>
}

// -----

!shared = !fly.ptr<ui8, shared>
fly.kernel @start_of_a_wave(%at: i64)
    attributes {work = affine_map<() -> (1)>, threads = 128 : i64} {
  %s = fly.shared 4096 : !shared
  %w = ub.poison : vector<4xi32>
  %sums = ub.poison : vector<8xf32>
  // expected-error @below {{cannot run mma.m16n8k16.f16, which takes a fly.matrix_step}}
  %0 = fly.matrix_start "mma.m16n8k16.f16" %w, %s[%at] + 0, %sums
      : vector<4xi32>, !shared, i64 -> vector<8xf32>
}

// -----

fly.kernel @half_a_wave() attributes {work = affine_map<() -> (1)>, threads = 32 : i64} {
  %w = ub.poison : vector<2xi32>
  %a = ub.poison : vector<2xi32>
  %sums = ub.poison : vector<4xf32>
  // expected-error @below {{needs a block of a multiple of 64 threads}}
  %0 = fly.matrix_step "mfma.16x16x16.f16" %w, %a, %sums : vector<2xi32>, vector<2xi32> -> vector<4xf32>
}

// -----

!shared = !fly.ptr<ui8, shared>
fly.kernel @half_a_group(%at: i64) attributes {work = affine_map<() -> (1)>, threads = 64 : i64} {
  %s = fly.shared 4096 : !shared
  %w = ub.poison : vector<4xi32>
  %sums = ub.poison : vector<8xf32>
  // expected-error @below {{needs a block of a multiple of 128 threads}}
  %0 = fly.matrix_start "wgmma.m64k16.f16" %w, %s[%at] + 0, %sums
      : vector<4xi32>, !shared, i64 -> vector<8xf32>
}

// -----

fly.kernel @integer_sums() attributes {work = affine_map<() -> (1)>, threads = 128 : i64} {
  %w = ub.poison : vector<2xi32>
  %a = ub.poison : vector<2xi32>
  %sums = ub.poison : vector<4xi32>
  // expected-error @below {{needs sums of 'f32'}}
  %0 = fly.matrix_step "mfma.16x16x16.f16" %w, %a, %sums : vector<2xi32>, vector<2xi32> -> vector<4xi32>
}

// -----

fly.kernel @few_weights() attributes {work = affine_map<() -> (1)>, threads = 128 : i64} {
  %w = ub.poison : vector<2xi32>
  %a = ub.poison : vector<4xi32>
  %sums = ub.poison : vector<4xf32>
  // expected-error @below {{needs 4 words of weights, not 'vector<2xi32>'}}
  %0 = fly.matrix_step "mfma.16x16x32.f16" %w, %a, %sums : vector<2xi32>, vector<4xi32> -> vector<4xf32>
}

// -----

fly.kernel @many_activations() attributes {work = affine_map<() -> (1)>, threads = 128 : i64} {
  %w = ub.poison : vector<4xi32>
  %a = ub.poison : vector<4xi32>
  %sums = ub.poison : vector<4xf32>
  // expected-error @below {{needs 2 words of activations, not 'vector<4xi32>'}}
  %0 = fly.matrix_step "mma.m16n8k16.bf16" %w, %a, %sums : vector<4xi32>, vector<4xi32> -> vector<4xf32>
}

// -----

fly.kernel @few_sums() attributes {work = affine_map<() -> (1)>, threads = 128 : i64} {
  %w = ub.poison : vector<4xi32>
  %a = ub.poison : vector<4xi32>
  %sums = ub.poison : vector<4xf32>
  // expected-error @below {{needs 8 sums}}
  %0 = fly.matrix_step "wmma.rdna4.16x16x16.f16" %w, %a, %sums : vector<4xi32>, vector<4xi32> -> vector<4xf32>
}

// -----

!shared = !fly.ptr<ui8, shared>
fly.kernel @ragged_columns(%at: i64)
    attributes {work = affine_map<() -> (1)>, threads = 128 : i64} {
  %s = fly.shared 4096 : !shared
  %w = ub.poison : vector<4xi32>
  %sums = ub.poison : vector<6xf32>
  // expected-error @below {{needs 4 sums for each 8 columns, up to 256}}
  %0 = fly.matrix_start "wgmma.m64k16.f16" %w, %s[%at] + 0, %sums
      : vector<4xi32>, !shared, i64 -> vector<6xf32>
}

// -----

!shared = !fly.ptr<ui8, shared>
fly.kernel @many_columns(%at: i64) attributes {work = affine_map<() -> (1)>, threads = 128 : i64} {
  %s = fly.shared 4096 : !shared
  %w = ub.poison : vector<4xi32>
  %sums = ub.poison : vector<132xf32>
  // expected-error @below {{needs 4 sums for each 8 columns, up to 256}}
  %0 = fly.matrix_start "wgmma.m64k16.f16" %w, %s[%at] + 0, %sums
      : vector<4xi32>, !shared, i64 -> vector<132xf32>
}

// -----

!shared = !fly.ptr<ui8, shared>
fly.kernel @device_activations(%p: !fly.ptr<ui8>, %at: i64)
    attributes {work = affine_map<() -> (1)>, threads = 128 : i64} {
  %s = fly.shared 4096 : !shared
  %w = ub.poison : vector<4xi32>
  %sums = ub.poison : vector<8xf32>
  // expected-error @below {{reads its activations from shared memory, at a multiple of 16 bytes}}
  %0 = fly.matrix_start "wgmma.m64k16.f16" %w, %p[%at] + 0, %sums
      : vector<4xi32>, !fly.ptr<ui8>, i64 -> vector<8xf32>
}

// -----

!shared = !fly.ptr<ui8, shared>
fly.kernel @odd_activations(%at: i64)
    attributes {work = affine_map<() -> (1)>, threads = 128 : i64} {
  %s = fly.shared 4096 : !shared
  %w = ub.poison : vector<4xi32>
  %sums = ub.poison : vector<8xf32>
  // expected-error @below {{reads its activations from shared memory, at a multiple of 16 bytes}}
  %0 = fly.matrix_start "wgmma.m64k16.f16" %w, %s[%at] + 8, %sums
      : vector<4xi32>, !shared, i64 -> vector<8xf32>
}

// -----

!shared = !fly.ptr<ui8, shared>
fly.kernel @no_wait(%at: i64) attributes {work = affine_map<() -> (1)>, threads = 128 : i64} {
  %s = fly.shared 4096 : !shared
  %w = ub.poison : vector<4xi32>
  %sums = ub.poison : vector<8xf32>
  // expected-error @below {{has sums in flight}}
  %0 = fly.matrix_start "wgmma.m64k16.f16" %w, %s[%at] + 0, %sums
      : vector<4xi32>, !shared, i64 -> vector<8xf32>
  %1 = arith.negf %0 : vector<8xf32>
}

// -----

!shared = !fly.ptr<ui8, shared>
fly.kernel @two_waits(%at: i64) attributes {work = affine_map<() -> (1)>, threads = 128 : i64} {
  %s = fly.shared 4096 : !shared
  %w = ub.poison : vector<4xi32>
  %sums = ub.poison : vector<8xf32>
  // expected-error @below {{has sums in flight}}
  %0 = fly.matrix_start "wgmma.m64k16.f16" %w, %s[%at] + 0, %sums
      : vector<4xi32>, !shared, i64 -> vector<8xf32>
  %1 = fly.matrix_wait %0 : vector<8xf32>
  %2 = fly.matrix_wait %0 : vector<8xf32>
}

// -----

fly.kernel @no_start() attributes {work = affine_map<() -> (1)>, threads = 128 : i64} {
  %sums = ub.poison : vector<4xf32>
  // expected-error @below {{needs the sums of a fly.matrix_start}}
  %0 = fly.matrix_wait %sums : vector<4xf32>
}

// -----

// expected-error @below {{is of the tile level, so it needs a scheduled kernel}}
fly.barrier

// -----

fly.kernel @signal(%p: !fly.ptr<ui8>, %at: i64) attributes {work = affine_map<() -> (1)>, threads = 128 : i64} {
  // expected-error @below {{needs its signal in shared memory}}
  fly.signal_arrive %p[%at] : !fly.ptr<ui8>, i64
}

// -----

!shared = !fly.ptr<ui8, shared>
fly.kernel @copy(%p: !fly.ptr<ui8>, %at: i64) attributes {work = affine_map<() -> (1)>, threads = 128 : i64} {
  %s = fly.shared 4096 : !shared
  // expected-error @below {{copies a multiple of 16 bytes from device memory}}
  fly.bulk_copy 24 from %p[%at] to %s[%at] signal %at : !fly.ptr<ui8>, i64, !shared, i64, i64
}

// -----

fly.kernel @copy_start(%p: !fly.ptr<ui8>, %at: i64) attributes {work = affine_map<() -> (1)>, threads = 128 : i64} {
  // expected-error @below {{copies from device memory to shared memory}}
  fly.copy_start 16 from %p[%at] to %p[%at] + 0 : !fly.ptr<ui8>, i64, !fly.ptr<ui8>, i64
}

// -----

fly.kernel @publish(%at: i64) attributes {work = affine_map<() -> (1)>, threads = 128 : i64} {
  %s = fly.shared 16 : !fly.ptr<ui8, shared>
  // expected-error @below {{needs its flag in device memory}}
  fly.publish %s[%at] : !fly.ptr<ui8, shared>, i64
}

// -----

fly.kernel @count(%p: !fly.ptr<ui8>, %at: i64) attributes {work = affine_map<() -> (1)>, threads = 128 : i64} {
  // expected-error @below {{counts in shared memory}}
  %0 = fly.count %p[%at] : !fly.ptr<ui8>, i64
}

// -----

fly.kernel @saturates() attributes {work = affine_map<() -> (1)>} {
  %bytes = ub.poison : vector<32xi8>
  %pairs = ub.poison : vector<16xi16>
  // expected-error @below {{could saturate: 2 times 255 times -128}}
  %0 = fly.dot %bytes in [0, 255], %bytes in [-128, 127], %pairs : vector<32xi8> -> vector<16xi16>
}

// -----

fly.kernel @both_signs() attributes {work = affine_map<() -> (1)>} {
  %bytes = ub.poison : vector<16xi8>
  %sums = ub.poison : vector<4xi32>
  // expected-error @below {{needs a range for each operand that its lanes can hold}}
  %0 = fly.dot %bytes in [-1, 255], %bytes in [0, 1], %sums : vector<16xi8> -> vector<4xi32>
}

// -----

fly.kernel @block_dot(%at: i64) attributes {work = affine_map<() -> (1)>} {
  // expected-error @below {{needs a multiple of 4 terms}}
  fly.block_dot %at, %at, %at {terms = 96 : i32, row_bytes = 128} : i64, i64, i64
}

// -----

fly.kernel @no_scales() attributes {work = affine_map<() -> (1)>, threads = 64 : i64} {
  %codes = ub.poison : vector<4xi32>
  %sums = ub.poison : vector<4xf32>
  // expected-error @below {{needs a scale for each operand}}
  %0 = fly.matrix_step "mfma.16x16x128.e2m1.e2m1" %codes, %codes, %sums
      : vector<4xi32>, vector<4xi32> -> vector<4xf32>
}
