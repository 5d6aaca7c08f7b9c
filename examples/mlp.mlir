// A linear layer, SiLU and another linear layer, as the importer writes them for an A100.
// docs/tour.md follows this graph through the compiler.
tide.graph version 2 attributes {device = "a100-80gb", library_bytes = 9568256, eager_peak = #tide.size<3411968>, eager_launches = 2, eager_bytes = #tide.size<5242880>, eager_randoms = #tide.size<0>} {
  %0 = tide.input 0 <[64, 16]> : tensor<64x16xf32>
  %1 = tide.input 1 <[4096, 16]> : tensor<4096x16xf32>
  %2 = tide.input 2 <[16, 64]> : tensor<16x64xf32>
  %3 = tide.view %0 <[16, 64] strides [1, 16]> : tensor<64x16xf32> to tensor<16x64xf32>
  %4 = tide.call pure "aten::mm"(%1, %3) layouts [#tide.layout<[4096, 64]>] {arguments = [#tide.operand<0>, #tide.operand<1>], out = "out", flops = #tide.size<8388608>, rule = #tide.rule<product factors [<parallel [0, -1, 0]>, <parallel [-1, 1, 1]>] linear [[0], [1]] adding "aten::addmm">} : (tensor<4096x16xf32>, tensor<16x64xf32>) -> (tensor<4096x64xf32>)
  %5 = tide.empty <[4096, 64]> : tensor<4096x64xf32>
  %6 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%4 : tensor<4096x64xf32>) outs(%5 : tensor<4096x64xf32>) {
  ^bb0(%in0: f32, %out: f32):
    %v0 = arith.constant 1.0000 : f32
    %v1 = arith.negf %in0 : f32
    %v2 = math.exp %v1 : f32
    %v3 = arith.constant 1.0000 : f32
    %v4 = arith.addf %v2, %v3 : f32
    %v5 = arith.divf %v0, %v4 : f32
    %v6 = arith.mulf %in0, %v5 : f32
    linalg.yield %v6 : f32
  } -> tensor<4096x64xf32>
  %7 = tide.view %2 <[64, 16] strides [1, 64]> : tensor<16x64xf32> to tensor<64x16xf32>
  %8 = tide.call pure "aten::mm"(%6, %7) layouts [#tide.layout<[4096, 16]>] {arguments = [#tide.operand<0>, #tide.operand<1>], out = "out", flops = #tide.size<8388608>, rule = #tide.rule<product factors [<parallel [0, -1, 0]>, <parallel [-1, 1, 1]>] linear [[0], [1]] adding "aten::addmm">} : (tensor<4096x64xf32>, tensor<64x16xf32>) -> (tensor<4096x16xf32>)
  tide.end_forward %8 : tensor<4096x16xf32>
  %9 = tide.tangent 0 relaid <[4096, 16]> : tensor<4096x16xf32>
  %10 = tide.view %9 <[16, 4096] strides [1, 16]> : tensor<4096x16xf32> to tensor<16x4096xf32>
  %11 = tide.call pure "aten::mm"(%10, %6) layouts [#tide.layout<[16, 64]>] {arguments = [#tide.operand<0>, #tide.operand<1>], out = "out", flops = #tide.size<8388608>, rule = #tide.rule<product factors [<parallel [0, -1, 0]>, <parallel [-1, 1, 1]>, <reduced [1, 0, -1]>] linear [[0], [1]] adding "aten::addmm">} : (tensor<16x4096xf32>, tensor<4096x64xf32>) -> (tensor<16x64xf32>)
  %12 = tide.view %2 <[16, 64]> : tensor<16x64xf32> to tensor<16x64xf32>
  %13 = tide.call pure "aten::mm"(%9, %12) layouts [#tide.layout<[4096, 64]>] {arguments = [#tide.operand<0>, #tide.operand<1>], out = "out", flops = #tide.size<8388608>, rule = #tide.rule<product factors [<parallel [0, -1, 0]>, <parallel [-1, 1, 1]>, <reduced [1, 0, -1]>] linear [[0], [1]] adding "aten::addmm">} : (tensor<4096x16xf32>, tensor<16x64xf32>) -> (tensor<4096x64xf32>)
  %14 = tide.empty <[4096, 64]> : tensor<4096x64xf32>
  %15 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%13, %4 : tensor<4096x64xf32>, tensor<4096x64xf32>) outs(%14 : tensor<4096x64xf32>) {
  ^bb0(%in0: f32, %in1: f32, %out: f32):
    %v0 = arith.constant 1.0000 : f32
    %v1 = arith.negf %in1 : f32
    %v2 = math.exp %v1 : f32
    %v3 = arith.constant 1.0000 : f32
    %v4 = arith.addf %v2, %v3 : f32
    %v5 = arith.divf %v0, %v4 : f32
    %v6 = arith.mulf %in0, %v5 : f32
    %v7 = arith.constant 1.0000 : f32
    %v8 = arith.subf %v7, %v5 : f32
    %v9 = arith.mulf %in1, %v8 : f32
    %v10 = arith.constant 1.0000 : f32
    %v11 = arith.addf %v9, %v10 : f32
    %v12 = arith.mulf %v6, %v11 : f32
    linalg.yield %v12 : f32
  } -> tensor<4096x64xf32>
  %16 = tide.view %15 <[64, 4096] strides [1, 64]> : tensor<4096x64xf32> to tensor<64x4096xf32>
  %17 = tide.call pure "aten::mm"(%16, %1) layouts [#tide.layout<[64, 16]>] {arguments = [#tide.operand<0>, #tide.operand<1>], out = "out", flops = #tide.size<8388608>, rule = #tide.rule<product factors [<parallel [0, -1, 0]>, <parallel [-1, 1, 1]>, <reduced [1, 0, -1]>] linear [[0], [1]] adding "aten::addmm">} : (tensor<64x4096xf32>, tensor<4096x16xf32>) -> (tensor<64x16xf32>)
  %18 = tide.view %17 <[64, 16]> : tensor<64x16xf32> to tensor<64x16xf32>
  tide.gradient 0 is %18 : tensor<64x16xf32>
  %19 = tide.view %11 <[16, 64]> : tensor<16x64xf32> to tensor<16x64xf32>
  tide.gradient 2 is %19 : tensor<16x64xf32>
}
