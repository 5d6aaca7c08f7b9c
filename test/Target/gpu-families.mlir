// RUN: lowtide-compile %s --save-kernels=%t -o %t.program
// RUN: FileCheck %s --check-prefix=TABLE < %t/kernels.csv
// RUN: FileCheck %s --check-prefix=MAP --implicit-check-not=setp.lt.s64 < %t/lowtide_0_map.ptx
// RUN: FileCheck %s --check-prefix=ROWS --implicit-check-not=bar.sync < %t/lowtide_1_rows.ptx
// RUN: FileCheck %s --check-prefix=COLUMNS --implicit-check-not=atom < %t/lowtide_2_columns.ptx
// RUN: FileCheck %s --check-prefix=TILES < %t/lowtide_3_map.ptx
// RUN: FileCheck %s --check-prefix=WIDE < %t/lowtide_4_map.ptx

// Each moves its operands and results once.
// TABLE: lowtide_0_map,map,256,1,16777216,16777216
// TABLE: lowtide_1_rows,rows,128,1,4227072,4227072
// TABLE: lowtide_2_columns,columns,256,1,8650752,8650752
// TABLE: lowtide_3_map,transpose,256,1,16777216,16777216

tide.graph version 2 attributes {device = "a100-80gb"} {
  %x = tide.input 0 <[8192, 256]> : tensor<8192x256xf32>
  %h = tide.input 1 <[8192, 256]> : tensor<8192x256xbf16>
  %y = tide.input 2 <[8192, 256]> : tensor<8192x256xf32>
  %z = tide.input 3 <[8192, 256]> : tensor<8192x256xf32>
  %huge = tide.input 4 <[4294967296]> : tensor<4294967296xf32>

  // A grid-stride loop of 128-bit accesses.
  // MAP: %nctaid.x
  // MAP: ld.global{{.*}}.{{v4.b32|v2.b64}}
  // MAP: st.global.{{v4.b32|v2.b64}}
  %0 = tide.kernel(%x) space <[2097152]> layouts [#tide.layout<[2097152]>]
      : (tensor<8192x256xf32>) -> tensor<2097152xf32> {
    %u = tide.load 0 at <[1]> : f32
    %v = arith.mulf %u, %u : f32
    tide.store %v to 0 at <[1]> : f32
  }

  // A short row stays within a warp, and halves are summed in fp32.
  // ROWS: ld.global{{.*}}.{{v4.b32|v2.b64}}
  // ROWS: add.rn.f32
  // ROWS: shfl.sync.bfly
  %1 = tide.kernel(%h) space <[8192, 256]> reducing [1] layouts [#tide.layout<[8192]>]
      : (tensor<8192x256xbf16>) -> tensor<8192xf32> {
    %u = tide.load 0 at <[256, 1]> : bf16
    %v = arith.extf %u : bf16 to f32
    %s = tide.reduce add %v : f32
    tide.store %s to 0 at <[1, 0]> : f32
  }

  // COLUMNS: st.shared
  // COLUMNS: bar.sync
  // COLUMNS: ld.shared
  %2 = tide.kernel(%y) space <[256, 32, 256]> reducing [1] layouts [#tide.layout<[256, 256]>]
      : (tensor<8192x256xf32>) -> tensor<256x256xf32> {
    %u = tide.load 0 at <[8192, 256, 1]> : f32
    %s = tide.reduce add %u : f32
    tide.store %s to 0 at <[256, 0, 1]> : f32
  }

  // A tile is 32 rows of 33, so that a column spreads over all the banks.
  // TILES: .shared {{.*}}[4224]
  // TILES: ld.global{{.*}}.{{v4.b32|v2.b64}}
  // TILES: bar.sync
  // TILES: st.global.{{v4.b32|v2.b64}}
  %3 = tide.kernel(%z) space <[256, 8192]> layouts [#tide.layout<[256, 8192]>]
      : (tensor<8192x256xf32>) -> tensor<256x8192xf32> {
    %u = tide.load 0 at <[1, 256]> : f32
    tide.store %u to 0 at <[8192, 1]> : f32
  }

  // WIDE: setp.lt.{{[su]}}64
  %4 = tide.kernel(%huge) space <[4294967296]> layouts [#tide.layout<[4294967296]>]
      : (tensor<4294967296xf32>) -> tensor<4294967296xf32> {
    %u = tide.load 0 at <[1]> : f32
    %v = arith.negf %u : f32
    tide.store %v to 0 at <[1]> : f32
  }
  tide.end_forward %0, %1, %2, %3, %4 : tensor<2097152xf32>, tensor<8192xf32>, tensor<256x256xf32>,
                                        tensor<256x8192xf32>, tensor<4294967296xf32>
}
