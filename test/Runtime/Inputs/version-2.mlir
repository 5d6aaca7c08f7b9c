tide.graph version 2 bounds [16] {
  %x = tide.input 0 <[s0, 8]> : tensor<?x8xf32> loc("x"("model.py":3:0))
  %w = tide.input 1 <[8, 8]> : tensor<8x8xf32>
  %h = tide.call pure "aten::mm"(%x, %w) layouts [#tide.layout<[s0, 8]>]
      {arguments = [#tide.operand<0>, #tide.operand<1>], out = "out", flops = #tide.size<128 * s0>,
       rule = #tide.rule<product with "tf32" factors [<parallel [0, -1, 0]>, <parallel [-1, 1, 1] fixed <0>>]
                         linear [[0], [1]] adding "aten::addmm">}
      : (tensor<?x8xf32>, tensor<8x8xf32>) -> tensor<?x8xf32>
  %y.out = tide.empty <[s0, 8]> : tensor<?x8xf32>
  %y = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i, j)>],
                       iterator_types = ["parallel", "parallel"]}
      ins(%h : tensor<?x8xf32>) outs(%y.out : tensor<?x8xf32>) {
  ^bb0(%u: f32, %out: f32):
    %noise = tide.random 0 at <[8, 1]>
    %r = arith.addf %u, %noise : f32
    linalg.yield %r : f32
  } -> tensor<?x8xf32>
  tide.end_forward %y : tensor<?x8xf32>
  %g = tide.tangent 0 <[s0, 8]> : tensor<?x8xf32>
  %xt = tide.view %x <[8, s0] strides [1, 8]> : tensor<?x8xf32> to tensor<8x?xf32>
  %dw = tide.call pure "aten::mm"(%xt, %g) layouts [#tide.layout<[8, 8]>] {out = "out"}
      : (tensor<8x?xf32>, tensor<?x8xf32>) -> tensor<8x8xf32>
  tide.gradient 1 is %dw : tensor<8x8xf32>
}
