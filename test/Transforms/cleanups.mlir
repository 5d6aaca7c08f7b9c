// RUN: lowtide-opt %s --canonicalize --cse | FileCheck %s
// RUN: lowtide-opt %s --cse --canonicalize=max-iterations=2 --tide-plan --cse --canonicalize \
// RUN:   --tide-verify-plan

#same = affine_map<(i, j) -> (i, j)>
#map = {indexing_maps = [#same, #same], iterator_types = ["parallel", "parallel"]}
!t = tensor<3x2xf32>
tide.graph version 2 {
  %x = tide.input 0 <[2, 3]> : tensor<2x3xf32>
  %t = tide.view %x <[3, 2] strides [1, 3]> : tensor<2x3xf32> to !t
  %e = tide.empty <[3, 2]> : !t

  // A copy stays, though its arithmetic folds away, since a view addresses its storage.
  // CHECK:      %[[COPY:.*]] = linalg.generic
  // CHECK-NEXT: ^bb0
  // CHECK-NEXT: linalg.yield
  // CHECK:      tide.view %[[COPY]] <[6]>
  %copy = linalg.generic #map ins(%t : !t) outs(%e : !t) {
  ^bb0(%in: f32, %out: f32):
    %one = arith.constant 1.0 : f32
    %same = arith.mulf %in, %one : f32
    linalg.yield %same : f32
  } -> !t
  %flat = tide.view %copy <[6]> : !t to tensor<6xf32>

  // Equal values are merged, unless the caller gets both. Constants stay in their bodies.
  // CHECK:      %[[VIEW:.*]] = tide.view %[[COPY]] <[3, 2]>
  // CHECK-NEXT: %[[A:.*]] = linalg.generic {{.*}} ins(%[[VIEW]]
  // CHECK-NEXT: ^bb0
  // CHECK-NEXT: arith.constant 2.0
  // CHECK:      %[[B:.*]] = linalg.generic {{.*}} ins(%[[VIEW]]
  // CHECK:      tide.end_forward %{{.*}}, %[[A]], %[[B]]
  %u = tide.view %copy <[3, 2]> : !t to !t
  %v = tide.view %copy <[3, 2]> : !t to !t
  %a = linalg.generic #map ins(%u : !t) outs(%e : !t) {
  ^bb0(%in: f32, %out: f32):
    %one = arith.constant 1.0 : f32
    %two = arith.addf %one, %one : f32
    %sum = arith.addf %in, %two : f32
    linalg.yield %sum : f32
  } -> !t
  %b = linalg.generic #map ins(%v : !t) outs(%e : !t) {
  ^bb0(%in: f32, %out: f32):
    %one = arith.constant 1.0 : f32
    %two = arith.addf %one, %one : f32
    %sum = arith.addf %in, %two : f32
    linalg.yield %sum : f32
  } -> !t
  tide.end_forward %flat, %a, %b : tensor<6xf32>, !t, !t
}
