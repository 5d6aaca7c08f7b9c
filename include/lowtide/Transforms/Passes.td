//===- Passes.td - The passes that plan a graph ---------------------------===//
//
// Each description says what the pass is for and what it needs, and ends with
// an example. test/Manual/passes.test runs the examples.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_TRANSFORMS_PASSES_TD
#define LOWTIDE_TRANSFORMS_PASSES_TD

include "mlir/Pass/PassBase.td"

class Tide_Pass<string name> : Pass<name, "::lowtide::tide::GraphOp">;

class Tide_SearchingPass<string name> : Tide_Pass<name> {
  let options = [
    Option<"budget", "budget", "std::string", "\"auto\"",
           "auto, lean, min, or a size such as 1048576 or 12GiB">,
    Option<"problemFile", "save-problem", "std::string", "",
           "Also write the scheduling problem to this file, for the benchmarks">,
    Option<"streamLimit", "stream-limit", "int64_t", "-1",
           "The one limit of tide-stream to search, instead of the planner's own">,
    ListOption<"preparation", "preparation", "::mlir::OpPassManager",
               "The passes that take a streamed graph to a fused one, as tide.graph(...)">,
    ListOption<"alternatives", "alternatives", "::mlir::OpPassManager",
               "Pipelines that may trade time for memory, each as tide.graph(...)">,
    ListOption<"placement", "placement", "::mlir::OpPassManager",
               "The passes that place a schedule in memory, as tide.graph(...)">
  ];
}

//===----------------------------------------------------------------------===//
// The driver
//===----------------------------------------------------------------------===//

def SearchPass : Tide_SearchingPass<"tide-search"> {
  let summary = "Run the other passes on variants of the graph, and pick a plan by the budget";
  let description = [{
    Streaming and recomputation pay only when memory is short, and the true peak is known only after
    placement. So this pass drives the others. `--tide-plan` is this pass with every phase filled in.

    1. It copies the graph into variants: the plain one, and with a `preparation` a few that
       `tide-stream` has streamed at different limits.
    2. It runs `preparation` on each. Each of `alternatives` then gives one more variant of the plain
       graph, and all of them run on the streamed ones.
    3. One search over all the variants finds the frontier of peak against time, and the budget
       picks a schedule on it.
    4. It runs `tide-rematerialize` and `placement` on that schedule's variant. If the `peak_bytes`
       that they record overshoots a size, it starts again from the next schedule on the frontier.

    If a pass fails on a streamed variant, that variant is dropped with a warning, and the search goes
    on with the others. After any other failure the graph is as it was.

    **Needs** a graph without stages, buffers or releases. Without a `preparation` it must be fused.

    ```mlir
    !t = tensor<64xf32>
    #l = #tide.layout<[64]>
    tide.graph version 1 {
      %x = tide.input 0 <[64]> : !t
      %a = tide.call pure "aten::sin"(%x) layouts [#l] {out = "out"} : (!t) -> !t
      %b = tide.call pure "aten::cos"(%a) layouts [#l] {out = "out"} : (!t) -> !t
      %c = tide.call pure "aten::tan"(%b) layouts [#l] {out = "out"} : (!t) -> !t
      tide.end_forward %c : !t
      %g = tide.tangent 0 <[64]> : !t
      %db = tide.call pure "aten::mul"(%g, %b) layouts [#l] {out = "out"} : (!t, !t) -> !t
      %da = tide.call pure "aten::mul"(%db, %a) layouts [#l] {out = "out"} : (!t, !t) -> !t
      tide.gradient 0 is %da : !t
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-search="budget=768 placement=tide.graph(tide-place)"
    tide.graph version 1 attributes {budget_bytes = 768 : i64, frontier_bytes = array<i64: 1024, 768>, ...
    ```
  }];
}

//===----------------------------------------------------------------------===//
// Rewrite
//===----------------------------------------------------------------------===//

def StreamPass : Tide_Pass<"tide-stream"> {
  let summary = "Run regions tile by tile, so that their large values are never whole";
  let description = [{
    No schedule peaks below its largest value, unless that value is never whole. Ops that cut the
    same large storages alike, by their indexing or by a call's `loops`, become a `tide.stream`,
    whose graph is then planned. Backward's streams make forward's large values again instead of
    having them saved. Weight gradients are summed over the tiles in place, in fp32 at least. Random
    numbers do not depend on the tiling. An op that needs a finished sum or maximum over the tiles
    waits for a further pass, which makes the same tiles again.

    First, the ops around a large product get one loop over its rows, through reshapes and slices.
    And a large value that is generated from small ones, as a mask is, is copied for each reader.

    A copy may differ from its original in the last bit. Where it meets a value that forward picked
    from the original, such as a maximum, backward picks that value again from the copy. If it
    cannot, the original is saved.

    A call that is left with a workspace of over 1 GiB, and over two bytes for each element of the
    limit, gets a loop of its own.

    Whatever the limit, a copy that unfolds its source for a call is made 2^22 elements at a time.
    On the host, halves that are widened for a convolution or attention are made in tiles too.

    **Needs** a graph without stages, buffers or releases. It runs before `tide-fuse`.

    ```mlir
    tide.graph version 1 {
      %x = tide.input 0 <[64, 8]> : tensor<64x8xf32>
      %w = tide.input 1 <[8, 256]> : tensor<8x256xf32>
      %h = tide.call pure "aten::mm"(%x, %w) layouts [#tide.layout<[64, 256]>]
          {out = "out", loops = [array<i32: 0, -1, 0>]}
          : (tensor<64x8xf32>, tensor<8x256xf32>) -> tensor<64x256xf32>
      %y = tide.kernel(%h) space <[64, 256]> reducing [1] layouts [#tide.layout<[64]>]
          : (tensor<64x256xf32>) -> tensor<64xf32> {
        %u = tide.load 0 at <[256, 1]> : f32
        %m = tide.reduce max %u : f32
        tide.store %m to 0 at <[1, 0]> : f32
      }
      tide.end_forward %y : tensor<64xf32>
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-stream=limit=4096
    %y = tide.stream(%x, %w) over <64> by 16 dims [0, -1, 0] ...
      tide.graph version 1 bounds [4, 16] ...
        ...
        %tile = tide.call pure "aten::mm"(...) ... -> tensor<16x256xf32>
        ...
        %maxima = tide.kernel(%tile) ... space <[16, 256]> reducing [1] ...
    ```
  }];
  let options = [
    Option<"limit", "limit", "int64_t", "0",
           "Stream values of more elements than this, in tiles of about as many; 0 for none">
  ];
}

def AccumulateProductsPass : Tide_Pass<"tide-accumulate-products"> {
  let summary = "Add each further term of a shared weight's gradient within its matrix product";
  let description = [{
    A weight that is used many times gets a partial gradient from each use. Where a gradient is the
    sum of two whole storages in full precision, and the later is a product with an `adding` form,
    that product adds to the earlier in place. The second term then never exists.

    **Needs** a graph without stages, buffers or releases. It runs before `tide-fuse`.

    ```mlir
    !t = tensor<8x8xf32>
    #l = #tide.layout<[8, 8]>
    tide.graph version 1 {
      %w = tide.input 0 <[8, 8]> : !t
      %x = tide.input 1 <[8, 8]> : !t
      tide.end_forward %w : !t
      %g = tide.tangent 0 <[8, 8]> : !t
      %a = tide.call pure "aten::mm"(%g, %w) layouts [#l] {out = "out", adding = "aten::addmm"}
          : (!t, !t) -> !t
      %b = tide.call pure "aten::mm"(%g, %x) layouts [#l] {out = "out", adding = "aten::addmm"}
          : (!t, !t) -> !t
      %dw = tide.kernel(%a, %b) space <[64]> layouts [#l] : (!t, !t) -> !t {
        %u = tide.load 0 at <[1]> : f32
        %v = tide.load 1 at <[1]> : f32
        %r = arith.addf %u, %v : f32
        tide.store %r to 0 at <[1]> : f32
      }
      tide.gradient 0 is %dw : !t
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-accumulate-products
    %a = tide.call pure "aten::mm"(%g, %w) ...
    %sum = tide.view %a ...
    %dw = tide.call pure "aten::addmm"(%sum, %g, %x) ... {in_place, out = "out"} ...
    ```
  }];
}

def HoistComparisonsPass : Tide_Pass<"tide-hoist-comparisons"> {
  let summary = "Compare in forward the saved values that backward only tests";
  let description = [{
    Where backward takes nothing from a saved value but one boolean for each element, as a ReLU's
    does, forward computes that mask. `tide-recompute-fusible` may then save it in the value's place.
    Values of fewer than 16,384 elements are left alone.

    **Needs** a graph without stages, buffers or releases. It runs before `tide-recompute-fusible`.

    ```mlir
    !t = tensor<32768xf32>
    #l = #tide.layout<[32768]>
    tide.graph version 1 {
      %x = tide.input 0 <[32768]> : !t
      %h = tide.call pure "aten::sin"(%x) layouts [#l] {out = "out"} : (!t) -> !t
      tide.end_forward %x : !t
      %g = tide.tangent 0 <[32768]> : !t
      %dx = tide.kernel(%h, %g) space <[32768]> layouts [#l] : (!t, !t) -> !t {
        %u = tide.load 0 at <[1]> : f32
        %v = tide.load 1 at <[1]> : f32
        %zero = arith.constant 0.0 : f32
        %positive = arith.cmpf ogt, %u, %zero : f32
        %r = arith.select %positive, %v, %zero : f32
        tide.store %r to 0 at <[1]> : f32
      }
      tide.gradient 0 is %dx : !t
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-hoist-comparisons
    %mask = tide.kernel(%h) ... -> tensor<32768xi1> {
      ...
      %positive = arith.cmpf ogt, ...
      ...
    tide.end_forward ...
    %g = tide.tangent 0 ...
    %dx = tide.kernel(%g, %mask) ...
    ```
  }];
}

def NarrowSavedPass : Tide_Pass<"tide-narrow-saved"> {
  let summary = "Save masks as bits, and indices in the fewest bytes that hold them";
  let description = [{
    A saved value is held for most of the step, so it is stored in as few bits as hold it exactly.
    A mask needs a multiple of 32 elements, and indices need their call's `index_limit`. Values of
    fewer than 16,384 elements are left alone.

    **Needs** a graph without stages, buffers or releases. It runs after `tide-recompute-fusible`, when it
    is known what is saved, and before `tide-fuse`, so that packing and unpacking join their neighbours.

    ```mlir
    !mask = tensor<32768xi1>
    tide.graph version 1 {
      %mask = tide.call opaque "my::forward"() layouts [#tide.layout<[32768]>] : () -> !mask
      tide.end_forward
      tide.call ordered "my::backward"(%mask) layouts [] : (!mask) -> ()
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-narrow-saved
    %bits = tide.kernel(%mask) space <[1024, 32]> reducing [1] ... -> tensor<1024xi32> {
      ...
    tide.end_forward
    %again = tide.kernel(%bits) space <[1024, 32]> ... -> tensor<32768xi1> {
      ...
    tide.call ordered "my::backward"(%again) ...
    ```
  }];
}

//===----------------------------------------------------------------------===//
// Fusion
//===----------------------------------------------------------------------===//

def FusePass : Tide_Pass<"tide-fuse"> {
  let summary = "Fuse pointwise ops and reductions into kernels";
  let description = [{
    A value that stays in registers costs neither memory nor a trip to it. This pass replaces every
    `linalg.generic` and `tide.pad` by `tide.kernel`s. Pointwise producers are inlined into their
    readers, reductions with too little parallelism are split in two, and nests that walk the same
    memory are merged. It sees through views by splitting loops, and does not fuse across a call
    where that would keep more bytes alive.

    **Needs** a graph without stages, buffers or releases.

    ```mlir
    !t = tensor<64xf32>
    #all = affine_map<(i) -> (i)>
    #one = affine_map<(i) -> ()>
    tide.graph version 1 {
      %x = tide.input 0 <[64]> : !t
      %0 = tide.empty <[64]> : !t
      %e = linalg.generic {indexing_maps = [#all, #all], iterator_types = ["parallel"]}
          ins(%x : !t) outs(%0 : !t) {
      ^bb0(%u: f32, %out: f32):
        %r = math.exp %u : f32
        linalg.yield %r : f32
      } -> !t
      %1 = tide.empty <[]> : tensor<f32>
      %sum = linalg.generic {indexing_maps = [#all, #one], iterator_types = ["reduction"]}
          ins(%e : !t) outs(%1 : tensor<f32>) {
      ^bb0(%u: f32, %out: f32):
        %r = arith.addf %out, %u : f32
        linalg.yield %r : f32
      } -> tensor<f32>
      tide.end_forward %sum : tensor<f32>
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-fuse
    %sum = tide.kernel(%x) space <[64]> reducing [0] ...
      %u = tide.load 0 at <[1]> : f32
      %e = math.exp %u : f32
      %r = tide.reduce add %e : f32
      tide.store %r to 0 at <[0]> : f32
    }
    ```
  }];
}

//===----------------------------------------------------------------------===//
// Schedule
//===----------------------------------------------------------------------===//

def RecomputeFusiblePass : Tide_Pass<"tide-recompute-fusible"> {
  let summary = "Recompute in backward the pointwise values that will fuse into their readers";
  let description = [{
    A pointwise op that fuses into its reader costs almost no time, so its result is not worth
    saving. This pass saves the fewest bytes from which backward's pointwise ops can be fed, by a
    minimum cut, and copies the ops beyond the cut into backward. Calls, reductions, values that a
    backward call reads and values whose readers a call separates are never recomputed here, because
    that would cost time.

    **Needs** a graph without stages, buffers or releases. It runs before `tide-fuse`.

    ```mlir
    !t = tensor<64xf32>
    #l = #tide.layout<[64]>
    tide.graph version 1 {
      %x = tide.input 0 <[64]> : !t
      %e = tide.kernel(%x) space <[64]> layouts [#l] : (!t) -> !t {
        %u = tide.load 0 at <[1]> : f32
        %r = math.exp %u : f32
        tide.store %r to 0 at <[1]> : f32
      }
      %y = tide.call pure "aten::cumsum"(%e) layouts [#l] {out = "out"} : (!t) -> !t
      tide.end_forward %y : !t
      %g = tide.tangent 0 <[64]> : !t
      %dx = tide.kernel(%g, %e) space <[64]> layouts [#l] : (!t, !t) -> !t {
        %u = tide.load 0 at <[1]> : f32
        %v = tide.load 1 at <[1]> : f32
        %r = arith.mulf %u, %v : f32
        tide.store %r to 0 at <[1]> : f32
      }
      tide.gradient 0 is %dx : !t
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-recompute-fusible
    %g = tide.tangent 0 ...
    %again = tide.kernel(%x) ...
      %u = tide.load 0 at <[1]> : f32
      %r = math.exp %u : f32
      ...
    %dx = tide.kernel(%g, %again) ...
    ```
  }];
}

def MergeRecomputationPass : Tide_Pass<"tide-merge-recomputation"> {
  let summary = "Make the saved operands of backward's calls again inside its kernels";
  let description = [{
    A call needs its operands in memory, so their recomputation cannot fuse into it. But if a kernel
    near the call already reads all that the operand is made from, it stores the operand too, and the
    call goes after it. That may cost three quarters of what a kernel of the operand's own would. It
    is still a write, so `--tide-plan` searches the graph both with and without this pass.

    **Needs** a fused graph without stages, buffers or releases.

    ```mlir
    !t = tensor<64xf32>
    #l = #tide.layout<[64]>
    tide.graph version 1 {
      %x = tide.input 0 <[64]> : !t
      %e = tide.kernel(%x) space <[64]> layouts [#l] : (!t) -> !t {
        %u = tide.load 0 at <[1]> : f32
        %r = math.exp %u : f32
        tide.store %r to 0 at <[1]> : f32
      }
      %y = tide.call pure "aten::cumsum"(%e) layouts [#l] {out = "out"} : (!t) -> !t
      tide.end_forward %y : !t
      %g = tide.tangent 0 <[64]> : !t
      %p = tide.call pure "aten::mul"(%g, %e) layouts [#l] {out = "out"} : (!t, !t) -> !t
      %q = tide.kernel(%x, %g) space <[64]> layouts [#l] : (!t, !t) -> !t {
        %u = tide.load 0 at <[1]> : f32
        %v = tide.load 1 at <[1]> : f32
        %r = arith.mulf %u, %v : f32
        tide.store %r to 0 at <[1]> : f32
      }
      %dx = tide.call pure "aten::add"(%p, %q) layouts [#l] {out = "out"} : (!t, !t) -> !t
      tide.gradient 0 is %dx : !t
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-merge-recomputation
    %g = tide.tangent 0 ...
    %both:2 = tide.kernel(%x, %g) ...
      ...
      %e = math.exp ...
      ...
    %p = tide.call pure "aten::mul"(%g, %both#1) ...
    %dx = tide.call pure "aten::add"(%p, %both#0) ...
    ```
  }];
}

def RematerializePass : Tide_SearchingPass<"tide-rematerialize"> {
  let summary = "Reorder and recompute until the peak is within a budget";
  let description = [{
    A value that is cheap to make and long to keep is better freed and made again. This pass writes
    the graph in the order of a schedule. A value may be recomputed many times, and one result of a
    kernel is recomputed by the slice of the kernel that it needs. Calls with effects, readers of
    written or transient inputs, and the ops that finish gradients run once and keep their order.

    Within `tide-search` it follows the schedule that the budget picked. By itself it runs
    `tide-search` with the options that it is given.

    **Needs** a fused graph without stages, buffers or releases. With a `preparation` it need not be fused.

    ```mlir
    !t = tensor<64xf32>
    #l = #tide.layout<[64]>
    tide.graph version 1 {
      %x = tide.input 0 <[64]> : !t
      %a = tide.call pure "aten::sin"(%x) layouts [#l] {out = "out"} : (!t) -> !t
      %b = tide.call pure "aten::cos"(%a) layouts [#l] {out = "out"} : (!t) -> !t
      %c = tide.call pure "aten::tan"(%b) layouts [#l] {out = "out"} : (!t) -> !t
      tide.end_forward %c : !t
      %g = tide.tangent 0 <[64]> : !t
      %db = tide.call pure "aten::mul"(%g, %b) layouts [#l] {out = "out"} : (!t, !t) -> !t
      %da = tide.call pure "aten::mul"(%db, %a) layouts [#l] {out = "out"} : (!t, !t) -> !t
      tide.gradient 0 is %da : !t
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-rematerialize=budget=768
    %g = tide.tangent 0 ...
    %db = tide.call pure "aten::mul"(%g, %b) ...
    %again = tide.call pure "aten::sin"(%x) ...
    %da = tide.call pure "aten::mul"(%db, %again) ...
    ```
  }];
}

def StageBackwardPass : Tide_Pass<"tide-stage-backward"> {
  let summary = "Hand over gradients as they are finished";
  let description = [{
    If backward returned all its gradients at the end, accumulation would hold a second full set, and
    no hook could update a weight until then. This pass moves each `tide.gradient` up to the last read
    of its value and of its input, and ends a stage whenever enough bytes of gradients are waiting.

    **Needs** a graph without stages, buffers or releases, in its final order.

    ```mlir
    !t = tensor<64xf32>
    #l = #tide.layout<[64]>
    tide.graph version 1 {
      %x = tide.input 0 <[64]> : !t
      %w = tide.input 1 <[64]> : !t
      tide.end_forward %x : !t
      %g = tide.tangent 0 <[64]> : !t
      %dw = tide.call pure "aten::mul"(%g, %x) layouts [#l] {out = "out"} : (!t, !t) -> !t
      %dx = tide.call pure "aten::neg"(%g) layouts [#l] {out = "out"} : (!t) -> !t
      tide.gradient 0 is %dx : !t
      tide.gradient 1 is %dw : !t
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-stage-backward=stage-bytes=256
    %dw = tide.call pure "aten::mul"(%g, %x) ...
    tide.gradient 1 is %dw ...
    tide.end_stage
    %dx = tide.call pure "aten::neg"(%g) ...
    tide.gradient 0 is %dx ...
    ```
  }];
  let options = [
    Option<"stageBytes", "stage-bytes", "int64_t", "1 << 18",
           "End a stage when this many bytes of gradients are waiting">
  ];
}

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

def AssignBuffersPass : Tide_Pass<"tide-assign-buffers"> {
  let summary = "Give each result a buffer, reusing those of dying operands";
  let description = [{
    A result that overwrites a dying operand needs no memory of its own. A kernel's result takes the
    buffer of an operand of the same size that dies there and is read exactly where the result is
    written. Saved values and saved outputs are donated to backward in this way. An input is reused
    if it is `donated`, or if the result is what `tide.write` would copy into it.

    **Needs** a fused graph without buffers or releases.

    ```mlir
    !t = tensor<64xf32>
    #l = #tide.layout<[64]>
    tide.graph version 1 {
      %x = tide.input 0 <[64]> : !t
      %a = tide.call pure "aten::sin"(%x) layouts [#l] {out = "out"} : (!t) -> !t
      %b = tide.kernel(%a) space <[64]> layouts [#l] : (!t) -> !t {
        %u = tide.load 0 at <[1]> : f32
        %r = math.exp %u : f32
        tide.store %r to 0 at <[1]> : f32
      }
      %y = tide.call pure "aten::cos"(%b) layouts [#l] {out = "out"} : (!t) -> !t
      tide.end_forward %y : !t
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-assign-buffers
    %shared = tide.buffer arena <256>
    %a = tide.call pure "aten::sin"(%x) into(%shared) ...
    %b = tide.kernel(%a) into(%shared) ...
      ...
    %own = tide.buffer owned <256>
    %y = tide.call pure "aten::cos"(%b) into(%own) ...
    ```
  }];
}

def OverlapCopiesPass : Tide_Pass<"tide-overlap-copies"> {
  let summary = "Start copies early and wait for them late";
  let description = [{
    A copy that is waited for at once leaves the device idle. This pass starts each copy to the host
    as soon as its value exists, and delays its wait until the link will have finished. It starts
    each copy to the device early enough to arrive in time. Either holds memory for longer, so none
    moves past an op at which the graph would exceed its peak, or the attribute `tide.ceiling` if
    that is higher. The pass records the time of the step with its remaining waits.

    **Needs** buffers, no releases, and each `tide.wait` right after its `tide.copy`.

    ```mlir
    !t = tensor<64xf32>
    #l = #tide.layout<[64]>
    tide.graph version 1 attributes {device = "t4", tide.ceiling = 1024} {
      %x = tide.input 0 <[64]> : !t
      %w = tide.input 1 host <[64]> : !t
      %y = tide.call pure "aten::neg"(%x) layouts [#l] {out = "out"} : (!t) -> !t
      %near = tide.copy to_device(%w) layouts [#l] : (!t) -> !t
      tide.wait %near from %w : !t
      %z = tide.call pure "aten::mul"(%y, %near) layouts [#l] {out = "out"} : (!t, !t) -> !t
      tide.end_forward %z : !t
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-assign-buffers --tide-overlap-copies
    %near = tide.copy to_device(%w) ...
    ...
    %y = tide.call pure "aten::neg"(%x) ...
    tide.wait %near from %w ...
    ```
  }];
}

def InsertReleasesPass : Tide_Pass<"tide-insert-releases"> {
  let summary = "Release each input, tangent and buffer at its last use";
  let description = [{
    Memory is free only once the executor drops its reference, which it does at a `tide.release`. So
    an input that backward does not read is not saved, and a tangent dies as soon as it is consumed.

    **Needs** any valid graph. It runs after `tide-assign-buffers`, so that buffers are released too.

    ```mlir
    !t = tensor<64xf32>
    #l = #tide.layout<[64]>
    tide.graph version 1 {
      %x = tide.input 0 <[64]> : !t
      %own = tide.buffer owned <256>
      %y = tide.call pure "aten::sin"(%x) into(%own) layouts [#l] {out = "out"} : (!t) -> !t
      tide.end_forward %y : !t
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-insert-releases
    %y = tide.call pure "aten::sin"(%x) into(%own) ...
    tide.release %x ...
    tide.end_forward %y ...
    tide.release %own ...
    ```
  }];
}

def AssignOffsetsPass : Tide_Pass<"tide-assign-offsets"> {
  let summary = "Place arena buffers at static offsets in a few segments";
  let description = [{
    An allocation for each buffer costs time and fragments memory, while one arena for the whole step
    would hold bytes that gradients need later. So buffers share a few segments. Those hold idle bytes
    only where that does not raise the peak, with or without the gradients, and between forward and
    backward at most 1% of what is saved. The pass records the peak as `peak_bytes`.

    **Needs** a graph with buffers and releases, and without segments.

    ```mlir
    !t = tensor<64xf32>
    #l = #tide.layout<[64]>
    tide.graph version 1 {
      %x = tide.input 0 <[64]> : !t
      %first = tide.buffer arena <256>
      %a = tide.call pure "aten::sin"(%x) into(%first) layouts [#l] {out = "out"} : (!t) -> !t
      %second = tide.buffer arena <256>
      %b = tide.call pure "aten::cos"(%a) into(%second) layouts [#l] {out = "out"} : (!t) -> !t
      tide.release %first : !tide.buffer
      tide.release %second : !tide.buffer
      tide.end_forward
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-assign-offsets
    tide.graph version 1 attributes {peak_bytes = 512 : i64} {
      ...
      %segment = tide.segment 512
      %first = tide.slot %segment offset 0 bytes <256>
      %a = tide.call pure "aten::sin"(%x) into(%first) ...
      %second = tide.slot %segment offset 256 bytes <256>
      ...
      tide.release %segment ...
    ```
  }];
}

def VerifyPlanPass : Tide_Pass<"tide-verify-plan"> {
  let summary = "Check a finished plan";
  let description = [{
    A wrong plan would not crash, but train on overwritten values. So this pass simulates the plan,
    without the liveness analysis that made it. Every read must find its value still in its buffer,
    live slots must not overlap, what escapes must own its memory, everything must be released once,
    and the peak must be the recorded one and within the budget.

    **Needs** a finished plan, as `tide-assign-offsets` leaves it.

    ```mlir
    !t = tensor<64xf32>
    #l = #tide.layout<[64]>
    tide.graph version 1 {
      %x = tide.input 0 <[64]> : !t
      %own = tide.buffer owned <256>
      tide.release %x : !t
      %y = tide.call pure "aten::sin"(%x) into(%own) layouts [#l] {out = "out"} : (!t) -> !t
      tide.end_forward %y : !t
      tide.release %own : !tide.buffer
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-verify-plan
    ... error: 'tide.call' op reads a value after its release
    ```
  }];
}

def PrintLivenessPass : Tide_Pass<"tide-print-liveness"> {
  let summary = "Report the bytes and live range of each storage as remarks";
  let description = [{
    Every pass that places memory trusts the liveness analysis, and this one shows it. Time is
    counted in steps: the ops that do something when the graph runs.

    **Needs** any valid graph.

    ```mlir
    !t = tensor<64xf32>
    #l = #tide.layout<[64]>
    tide.graph version 1 {
      %x = tide.input 0 <[64]> : !t
      %a = tide.call pure "aten::sin"(%x) layouts [#l] {out = "out"} : (!t) -> !t
      tide.end_forward %x : !t
      %g = tide.tangent 0 <[64]> : !t
      %dx = tide.call pure "aten::mul"(%g, %a) layouts [#l] {out = "out"} : (!t, !t) -> !t
      tide.gradient 0 is %dx : !t
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-print-liveness 2>&1 | grep remark:
    ... remark: 256 bytes, live [-1, 1], output
    ... remark: 256 bytes, live [0, 3], saved
    ... remark: 256 bytes, live [2, 3]
    ... remark: 256 bytes, live [3, 4], gradient
    ```
  }];
}

#endif // LOWTIDE_TRANSFORMS_PASSES_TD
