// RUN: lowtide-opt %s -o /dev/null
// RUN: sed 's/over <64>/over <48>/; s/bounds \[4,/bounds [3,/' %s | not lowtide-opt 2>&1 | FileCheck %s --check-prefix=UNITS
// RUN: sed 's/bounds \[4,/bounds [5,/' %s | not lowtide-opt 2>&1 | FileCheck %s --check-prefix=BOUNDS
// RUN: sed 's/dims \[0, 0/dims [0, 2/' %s | not lowtide-opt 2>&1 | FileCheck %s --check-prefix=DIM
// RUN: sed 's/dims \[0, 0/dims [0, -1/' %s | not lowtide-opt 2>&1 | FileCheck %s --check-prefix=TILE
// RUN: sed 's/dims \[0, 0/dims [0/' %s | not lowtide-opt 2>&1 | FileCheck %s --check-prefix=EDGES
// RUN: sed '/^ *tide.write/d' %s | not lowtide-opt 2>&1 | FileCheck %s --check-prefix=UNWRITTEN
// RUN: sed 's/call pure/call random/' %s | not lowtide-opt 2>&1 | FileCheck %s --check-prefix=EFFECT
// RUN: sed 's/parallel \[0, 0/parallel [0, 1/' %s | not lowtide-opt 2>&1 | FileCheck %s --check-prefix=LOOP

// UNITS: error: {{.*}} cuts a dimension that its units do not divide
// BOUNDS: error: {{.*}} needs the outer device and bounds
// DIM: error: {{.*}} cuts a dimension that tensor 1 lacks
// TILE: error: {{.*}} is not a tile of the stream's tensor
// EDGES: error: {{.*}} needs a dimension and an input for each operand and result
// UNWRITTEN: error: {{.*}} must be written exactly if it is a result
// EFFECT: error: {{.*}} cannot be in a stream
// LOOP: error: {{.*}} has a factor whose dimensions are missing or differ in size
tide.graph version 2 {
  %x = tide.input 0 <[64, 8]> : tensor<64x8xf32>
  %y = tide.stream(%x) over <64> by 16 dims [0, 0] layouts [#tide.layout<[64, 8]>]
      : (tensor<64x8xf32>) -> tensor<64x8xf32> {
    tide.graph version 2 bounds [4, 16] {
      %from = tide.input 0 <[16, 8]> : tensor<16x8xf32>
      %to = tide.input 1 <[16, 8]> : tensor<16x8xf32>
      %sine = tide.call pure "aten::sin"(%from) layouts [#tide.layout<[16, 8]>]
          {rule = #tide.rule<other factors [<parallel [0, 0]>]>} : (tensor<16x8xf32>) -> tensor<16x8xf32>
      tide.write %sine to %to : tensor<16x8xf32>
      tide.end_forward
    }
  }
  tide.end_forward %y : tensor<64x8xf32>
}
