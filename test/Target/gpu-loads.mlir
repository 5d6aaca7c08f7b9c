// RUN: lowtide-opt %s --tide-place | lowtide-compile --save-kernels=%t -o %t.program
// RUN: FileCheck %s --check-prefix=SCALE < %t/lowtide_0_map.ptx
// RUN: FileCheck %s --check-prefix=TILES --implicit-check-not=global.b16 < %t/lowtide_1_map.ptx
// RUN: FileCheck %s --check-prefix=GATHER < %t/lowtide_2_columns.ptx
// RUN: FileCheck %s --check-prefix=COLUMNS < %t/lowtide_3_columns.ptx
// RUN: FileCheck %s --check-prefix=MAX < %t/lowtide_4_rows.ptx

// A thread makes few loads, and wide ones.

!halves = tensor<8192x256xbf16>
tide.graph version 2 attributes {device = "h100"} {
  %a = tide.input 0 <[8192, 256]> : !halves
  %b = tide.input 1 <[8192, 256]> : !halves
  %c = tide.input 2 <[8192, 256]> : !halves
  %d = tide.input 3 <[8192, 256]> : !halves
  %e = tide.input 4 <[512, 4096]> : tensor<512x4096xf32>
  %scale = tide.input 5 <[256]> : tensor<256xf32>
  %places = tide.input 6 <[1024, 8]> : tensor<1024x8xi64>

  // Two loads of the scales serve four rows.
  // SCALE-COUNT-6: ld.global
  // SCALE-NOT:     ld.global
  // SCALE-COUNT-4: st.global
  %0 = tide.kernel(%a, %scale) space <[8192, 256]> layouts [#tide.layout<[8192, 256]>]
      : (!halves, tensor<256xf32>) -> !halves {
    %u = tide.load 0 at <[256, 1]> : bf16
    %s = tide.load 1 at <[0, 1]> : f32
    %v = arith.extf %u : bf16 to f32
    %w = arith.mulf %v, %s : f32
    %x = arith.truncf %w : f32 to bf16
    tide.store %x to 0 at <[256, 1]> : bf16
  }

  // A tile of halves is 64 rows of 65.
  // TILES: .shared {{.*}}[8320]
  %1 = tide.kernel(%b) space <[256, 8192]> layouts [#tide.layout<[256, 8192]>]
      : (!halves) -> tensor<256x8192xbf16> {
    %u = tide.load 0 at <[1, 256]> : bf16
    tide.store %u to 0 at <[8192, 1]> : bf16
  }

  // The rows that are gathered decide the width, and not the smaller result.
  // GATHER: ld.global{{.*}}.{{v4.b32|v2.b64}}
  %2 = tide.kernel(%places, %c) space <[1024, 8, 256]> reducing [1]
      layouts [#tide.layout<[1024, 256]>] : (tensor<1024x8xi64>, !halves) -> tensor<1024x256xf32> {
    %place = tide.load 0 at <[8, 1, 0]> : i64
    %rows = tide.index <[0, 0, 0] offset 8192>
    %inside = arith.cmpi ult, %place, %rows : i64
    %u = tide.gather 1 at <[0, 0, 1]> plus %place times <256> if %inside : bf16
    %v = arith.extf %u : bf16 to f32
    %s = tide.reduce add %v : f32
    tide.store %s to 0 at <[256, 0, 1]> : f32
  }

  // A thread reads the eight warps' parts of one column, and then the totals of its own eight.
  // COLUMNS-COUNT-16: ld.shared
  // COLUMNS-NOT:      ld.shared
  %3 = tide.kernel(%d) space <[256, 32, 256]> reducing [1] layouts [#tide.layout<[256, 256]>]
      : (!halves) -> tensor<256x256xf32> {
    %u = tide.load 0 at <[8192, 256, 1]> : bf16
    %v = arith.extf %u : bf16 to f32
    %s = tide.reduce add %v : f32
    tide.store %s to 0 at <[256, 0, 1]> : f32
  }

  // A maximum is one instruction, and a lane reads one warp's.
  // MAX:     max.NaN.f32
  // MAX:     ld.shared
  // MAX-NOT: ld.shared
  %4 = tide.kernel(%e) space <[512, 4096]> reducing [1] layouts [#tide.layout<[512]>]
      : (tensor<512x4096xf32>) -> tensor<512xf32> {
    %u = tide.load 0 at <[4096, 1]> : f32
    %s = tide.reduce max %u : f32
    tide.store %s to 0 at <[1, 0]> : f32
  }
  tide.end_forward %0, %1, %2, %3, %4
      : !halves, tensor<256x8192xbf16>, tensor<1024x256xf32>, tensor<256x256xf32>, tensor<512xf32>
}
