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

class Tide_StreamingPass<string name> : Tide_Pass<name> {
  let options = [
    Option<"limit", "limit", "int64_t", "0",
           "A value of more elements than this is large; 0 for none">
  ];
}

class Tide_RegionPass<string name> : Tide_Pass<name> {
  let options = [
    Option<"limit", "limit", "int64_t", "0",
           "A value of more elements than this is large; 0 for none">,
    Option<"held", "held", "int64_t", "0",
           "The elements that a tile of a long region may hold at once; 0 for short regions">
  ];
}

//===----------------------------------------------------------------------===//
// The driver
//===----------------------------------------------------------------------===//

def SearchPass : Tide_Pass<"tide-search"> {
  let summary = "Run the other passes on variants of the graph, and pick a plan by the budget";
  let description = [{
    Streaming and recomputation pay only when memory is short, and the true peak is known only after
    placement. So this pass drives the others. `--tide-plan` runs it with every phase filled in.

    1. It copies the graph into variants: the plain one, and with a `preparation` a few that
       `--tide-stream` has streamed at different limits. Each of `forms` that changes the graph gives
       as many more.
    2. It runs `preparation` on each. Each of `alternatives` then gives one more variant of the plain
       graph, and all of them run on the streamed ones.
    3. One search over all the variants finds the frontier of peak against time, and the budget
       picks a schedule on it.
    4. It runs `tide-rematerialize` and `placement` on that schedule's variant. If the `peak_bytes`
       that they record overshoots a size, it starts again from the next schedule on the frontier.

    Steps 1 to 3 do not depend on the budget. The file `frontier` keeps their result, so that a later run
    on the same graph makes only the variant that its budget picks. A file that does not fit the graph
    is searched and written anew.

    If a pass fails on a streamed variant, that variant is dropped with a warning, and the search goes
    on with the others. After any other failure the graph is as it was.

    **Needs** a graph without stages, buffers or releases. Without a `preparation` it must be fused.

    ```mlir
    !t = tensor<64xf32>
    #l = #tide.layout<[64]>
    tide.graph version 2 {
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
    tide.graph version 2 attributes {budget_bytes = 768 : i64, frontier_bytes = array<i64: 1024, 768>, ...
    ```
  }];
  let options = [
    Option<"budget", "budget", "std::string", "\"auto\"",
           "auto, lean, min, or a size such as 1048576 or 12GiB">,
    Option<"problemFile", "save-problem", "std::string", "",
           "Also write the scheduling problem to this file, for the benchmarks">,
    Option<"frontierFile", "frontier", "std::string", "",
           "Take the search's result from this file, or else keep it there">,
    Option<"streamLimit", "stream-limit", "int64_t", "-1",
           "The one limit of tide-stream to search, instead of the planner's own">,
    Option<"streamHeld", "stream-held", "int64_t", "0",
           "With stream-limit, what a tile of a long region may hold">,
    ListOption<"forms", "forms", "::mlir::OpPassManager",
               "Pipelines that each give another graph to start from, as tide.graph(...)">,
    ListOption<"preparation", "preparation", "::mlir::OpPassManager",
               "The passes that take a streamed graph to a fused one, as tide.graph(...)">,
    ListOption<"alternatives", "alternatives", "::mlir::OpPassManager",
               "Pipelines that may trade time for memory, each as tide.graph(...)">,
    ListOption<"placement", "placement", "::mlir::OpPassManager",
               "The passes that place a schedule in memory, as tide.graph(...)">
  ];
}

//===----------------------------------------------------------------------===//
// Rewrite
//===----------------------------------------------------------------------===//

def DropAbsentPass : Tide_Pass<"tide-drop-absent"> {
  let summary = "Leave out the gradients of outputs that the loss does not use";
  let description = [{
    The front end marks with `tide.absent` the zeros that stand for such a gradient. A sum with one of
    them becomes its other term, if that has the sum's type and layout.

    **Needs** a graph without stages, buffers or releases.

    ```mlir
    !t = tensor<64xf32>
    #l = #tide.layout<[64]>
    tide.graph version 2 {
      %x = tide.input 0 <[64]> : !t
      tide.end_forward %x : !t
      %g = tide.tangent 0 <[64]> : !t
      %none = tide.kernel() space <[64]> layouts [#l] {tide.absent} : () -> !t {
        %zero = arith.constant 0.0 : f32
        tide.store %zero to 0 at <[1]> : f32
      }
      %sum = tide.kernel(%g, %none) space <[64]> layouts [#l] : (!t, !t) -> !t {
        %u = tide.load 0 at <[1]> : f32
        %v = tide.load 1 at <[1]> : f32
        %w = arith.addf %u, %v : f32
        tide.store %w to 0 at <[1]> : f32
      }
      %dx = tide.call pure "aten::neg"(%sum) layouts [#l] : (!t) -> !t
      tide.gradient 0 is %dx : !t
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-drop-absent
    %g = tide.tangent 0 ...
    %dx = tide.call pure "aten::neg"(%g) ...
    ```
  }];
}

def ShareCastsPass : Tide_Pass<"tide-share-casts"> {
  let summary = "Cast a value once for all its readers in forward";
  let description = [{
    Autocast casts anew at every use, and each copy would be saved. Equal casts to a half type become
    one, and so do equal casts of an input. A cast that is an output stays apart.

    **Needs** a graph without stages, buffers or releases.

    ```mlir
    !h = tensor<64xbf16>
    #l = #tide.layout<[64]>
    tide.graph version 2 {
      %x = tide.input 0 <[64]> : tensor<64xf32>
      %a = tide.kernel(%x) space <[64]> layouts [#l] : (tensor<64xf32>) -> !h {
        %u = tide.load 0 at <[1]> : f32
        %v = arith.truncf %u : f32 to bf16
        tide.store %v to 0 at <[1]> : bf16
      }
      %b = tide.kernel(%x) space <[64]> layouts [#l] : (tensor<64xf32>) -> !h {
        %u = tide.load 0 at <[1]> : f32
        %v = arith.truncf %u : f32 to bf16
        tide.store %v to 0 at <[1]> : bf16
      }
      %y = tide.call pure "aten::mul"(%a, %b) layouts [#l] : (!h, !h) -> !h
      tide.end_forward %y : !h
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-share-casts
    %a = tide.kernel(%x) ...
    ...
    %y = tide.call pure "aten::mul"(%a, %a) ...
    ```
  }];
}

def GenerateGathersPass : Tide_Pass<"tide-generate-gathers"> {
  let summary = "Turn a gather of rows into a kernel that fuses with its readers";
  let description = [{
    It takes an `indexed` call that reads at least 65,536 elements, and eight for each index. All its readers
    must be generated code, with no other call ahead of them. Its rows are then never stored, and backward
    gathers them again. The indices are checked once, as soon as they are known.

    **Needs** a graph without stages, buffers or releases. The passes that cut or move rows must come first.

    ```mlir
    !rows = tensor<4096x32xf32>
    tide.graph version 2 {
      %x = tide.input 0 <[100, 32]> : tensor<100x32xf32>
      %i = tide.input 1 <[4096]> : tensor<4096xi64>
      %rows = tide.call pure "aten::index_select"(%x, %i) layouts [#tide.layout<[4096, 32]>]
          {rule = #tide.rule<other indexed <take [1]>>} : (tensor<100x32xf32>, tensor<4096xi64>) -> !rows
      %y = tide.pad %rows low <[1, 0]> in <[4097, 32]> : !rows to tensor<4097x32xf32>
      tide.end_forward %y : tensor<4097x32xf32>
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-generate-gathers
    tide.call ordered "aten::_assert_async.msg"...
    ...
    ... = tide.gather 1 at <[0, 1]> plus ... times <32> if ...
    ```
  }];
}

def GeneratePicksPass : Tide_Pass<"tide-generate-picks"> {
  let summary = "Turn `x[arange(n), columns]` and its backward into kernels";
  let description = [{
    An `indexed` call cannot run in tiles. Where it takes one element from each row of a matrix of floats
    in turn, a kernel compares each position with the row's index instead. That fuses with a softmax, and
    can be cut by rows. The indices are still checked.

    **Needs** a graph without stages, buffers or releases.

    ```mlir
    !i = tensor<4xi64>
    tide.graph version 2 {
      %x = tide.input 0 <[4, 8]> : tensor<4x8xf32>
      %columns = tide.input 1 <[4]> : !i
      %rows = tide.kernel() space <[4]> layouts [#tide.layout<[4]>] : () -> !i {
        %row = tide.index <[1]>
        tide.store %row to 0 at <[1]> : i64
      }
      %y = tide.call pure "aten::index.Tensor"(%x, %rows, %columns) layouts [#tide.layout<[4]>]
          {rule = #tide.rule<other indexed <read [1, 2]>>} : (tensor<4x8xf32>, !i, !i) -> tensor<4xf32>
      tide.end_forward %y : tensor<4xf32>
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-generate-picks
    tide.call ordered "aten::_assert_async.msg"...
    ... = tide.kernel(%x, ...) space <[4, 8]> reducing [1] ...
    ```
  }];
}

def SkipRowsPass : Tide_Pass<"tide-skip-rows"> {
  let summary = "Run a loss head only on the rows whose labels count";
  let description = [{
    It starts from a `tide.ignored_rows`, which it removes. The head is the widest matrices that meet the
    labels, with the products that make and read them. It is rewritten only if each op treats the rows
    apart, and all that leaves it is proved to be zero in the ignored rows. It then runs on a gathered
    copy of the rows that count, and its results are spread among zeros.

    **Needs** a graph without stages, buffers or releases.

    ```mlir
    tide.graph version 2 bounds [64] {
      %x = tide.input 0 <[64, 8]> : tensor<64x8xf32>
      %w = tide.input 1 <[8, 256]> : tensor<8x256xf32>
      %labels = tide.input 2 <[64]> : tensor<64xi64>
      tide.ignored_rows %labels equal -100 but <s0> : tensor<64xi64>
      %logits = tide.call pure "aten::mm"(%x, %w) layouts [#tide.layout<[64, 256]>]
          {flops = #tide.size<262144>, rule = #tide.rule<product factors [<parallel [0, -1, 0]>]>}
          : (tensor<64x8xf32>, tensor<8x256xf32>) -> tensor<64x256xf32>
      %losses = tide.kernel(%logits, %labels) space <[64, 256]> reducing [1] layouts [#tide.layout<[64]>]
          : (tensor<64x256xf32>, tensor<64xi64>) -> tensor<64xf32> {
        %logit = tide.load 0 at <[256, 1]> : f32
        %label = tide.load 1 at <[1, 0]> : i64
        %ignored = arith.constant -100 : i64
        %counts = arith.cmpi ne, %label, %ignored : i64
        %zero = arith.constant 0.0 : f32
        %term = arith.select %counts, %logit, %zero : f32
        %sum = tide.reduce add %term : f32
        tide.store %sum to 0 at <[1, 0]> : f32
      }
      tide.end_forward %losses : tensor<64xf32>
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-skip-rows
    ... = tide.call pure "aten::index_select"(%x, ...) layouts [#tide.layout<[s0, 8]>] ...
    %logits = tide.call pure "aten::mm"(..., %w) layouts [#tide.layout<[s0, 256]>] ...
    ```
  }];
}

def ChooseLayoutsPass : Tide_Pass<"tide-choose-layouts"> {
  let summary = "Give each call its preferred layouts, and spread them through generated code";
  let description = [{
    A call takes its `preferred` form, and its operands are copied if they lie otherwise. The result of a
    `linalg.generic` or a `tide.pad` then follows its largest operand that has moved, if it has three
    dimensions or more. A call takes its `accepted` form if an operand arrives that way. Any other call, an
    output and a gradient get a copy in the layout that the graph gave.

    A mask that numbers its random draws by its own memory moves with its first reader. It is then
    another draw from the same sequence.

    **Needs** a graph without stages, buffers or releases.

    ```mlir
    !t = tensor<2x4x8xf32>
    #l = #tide.layout<[2, 4, 8]>
    #rule = #tide.rule<other forms [<preferred
        [<[2, 4, 8] strides [32, 1, 4]>, <[2, 4, 8] strides [32, 1, 4]>] flops <0> workspace <0> rule <other>>]>
    tide.graph version 2 {
      %x = tide.input 0 <[2, 4, 8]> : !t
      %a = tide.call pure "example::filter"(%x) layouts [#l] {rule = #rule} : (!t) -> !t
      %b = tide.call pure "example::filter"(%a) layouts [#l] {rule = #rule} : (!t) -> !t
      tide.end_forward %b : !t
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-choose-layouts
    ... = tide.kernel(%x) space <[2, 4, 8]> layouts [#tide.layout<[2, 4, 8] strides [32, 1, 4]>] ...
    ...
    ... = tide.call pure "example::filter"(...) layouts [#tide.layout<[2, 4, 8] strides [32, 1, 4]>] ...
    ... = tide.call pure "example::filter"(...) layouts [#tide.layout<[2, 4, 8] strides [32, 1, 4]>] ...
    ... = tide.kernel(...) space <[2, 4, 8]> layouts [#tide.layout<[2, 4, 8]>] ...
    ```
  }];
}

def UnfoldConvolutionsPass : Tide_Pass<"tide-unfold-convolutions"> {
  let summary = "Turn a CPU's channels-last convolutions into products, where that pays";
  let description = [{
    It reads the `window` of each call.

    | Call | Becomes | If |
    |---|---|---|
    | A pointwise convolution, or one of its gradients | A product | It has one group. |
    | Any other gradient of weights with one group | A product with the unfolded input | That is 15% faster, or its time is not known. |
    | The gradient of depthwise weights | Two kernels | The call's workspace is larger than its input. |

    An input is unfolded only if it has no halves, at least 8 channels and a fixed number of samples. One
    sample's patches must not be larger than the call's operands.

    **Needs** a graph without stages, buffers or releases.

    ```mlir
    !x = tensor<2x4x16xf32>
    !y = tensor<2x8x16xf32>
    tide.graph version 2 {
      %x = tide.input 0 <[2, 4, 16] strides [64, 1, 4]> : !x
      %w = tide.input 1 <[8, 4, 1]> : tensor<8x4x1xf32>
      %y = tide.call pure "aten::convolution"(%x, %w) layouts [#tide.layout<[2, 8, 16] strides [128, 1, 8]>]
          {rule = #tide.rule<convolution window <plain stride <[1]> padding <[0]> dilation <[1]> groups 1>>}
          : (!x, tensor<8x4x1xf32>) -> !y
      tide.end_forward %y : !y
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-unfold-convolutions
    ... = tide.call pure "aten::mm"(...) layouts [#tide.layout<[32, 8]>] ...
    ```
  }];
}

def WidenCallsPass : Tide_Pass<"tide-widen-calls"> {
  let summary = "Run a call of halves in fp32, where that is faster or leaner";
  let description = [{
    A call takes its `wide` form if that is predicted to be 1.5 times as fast, and faster even with its
    casts. It also does if its own workspace is twice of all that the wide call needs, unless that would
    take twice as long.

    **Needs** a graph without stages, buffers or releases.

    ```mlir
    !t = tensor<64x64xbf16>
    tide.graph version 2 {
      %x = tide.input 0 <[64, 64]> : !t
      %y = tide.call pure "example::filter"(%x) layouts [#tide.layout<[64, 64]>]
          {flops = #tide.size<4000000>, rule = #tide.rule<other
              forms [<wide [<[64, 64]>, <[64, 64]>] flops <1000000> workspace <0> rule <other>>]>}
          : (!t) -> !t
      tide.end_forward %y : !t
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-widen-calls
    ... = tide.kernel(%x) ... {tide.widened} : (tensor<64x64xbf16>) -> tensor<64x64xf32> ...
    ...
    ... = tide.call pure "example::filter"(...) ... : (tensor<64x64xf32>) -> tensor<64x64xf32>
    ```
  }];
}

def DelayWaitsPass : Tide_Pass<"tide-delay-waits"> {
  let summary = "Move the wait for each collective down to its first reader";
  let description = [{
    The transfer then overlaps the work in between. At most two are in flight, since each holds its
    operands and its results. None stays in flight beyond its phase.

    **Needs** a graph without stages, buffers or releases.

    ```mlir
    !t = tensor<64xf32>
    #l = #tide.layout<[64]>
    tide.graph version 2 {
      %x = tide.input 0 <[64]> : !t
      %sent = tide.call ordered "c10d::all_reduce"(%x) layouts [#l] {pending} : (!t) -> !t
      %sum = tide.call ordered "c10d::wait"(%sent, %x) layouts [#l] : (!t, !t) -> !t
      %a = tide.call pure "aten::sin"(%x) layouts [#l] : (!t) -> !t
      %y = tide.call pure "aten::mul"(%a, %sum) layouts [#l] : (!t, !t) -> !t
      tide.end_forward %y : !t
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-delay-waits
    %a = tide.call pure "aten::sin"(%x) ...
    %sum = tide.call ordered "c10d::wait"(%sent, %x) ...
    %y = tide.call pure "aten::mul"(%a, %sum) ...
    ```
  }];
}

def AccumulateRowsPass : Tide_Pass<"tide-accumulate-rows"> {
  let summary = "Add an embedding's gradient to that of a tied weight, in place";
  let description = [{
    An embedding's own gradient is as large as its weight, and nearly all zeros. Where a gradient is the
    sum of two whole storages, and a call with an `adding` operator and a `workspace` for that makes one
    of them, the call adds to the other instead. It does so if that workspace is at most a third of the
    term that it spares, at the bounds.

    **Needs** a graph without stages, buffers or releases.

    ```mlir
    !t = tensor<1024x8xf32>
    #l = #tide.layout<[1024, 8]>
    tide.graph version 2 {
      %w = tide.input 0 <[1024, 8]> : !t
      tide.end_forward %w : !t
      %g = tide.tangent 0 <[1024, 8]> : !t
      %a = tide.call pure "example::dense"(%g) layouts [#l] : (!t) -> !t
      %b = tide.call pure "example::rows"(%g) layouts [#l]
          {rule = #tide.rule<other adding "example::add_rows" workspace <512>>} : (!t) -> !t
      %dw = tide.kernel(%a, %b) space <[8192]> layouts [#l] : (!t, !t) -> !t {
        %u = tide.load 0 at <[1]> : f32
        %v = tide.load 1 at <[1]> : f32
        %r = arith.addf %u, %v : f32
        tide.store %r to 0 at <[1]> : f32
      }
      tide.gradient 0 is %dw : !t
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-accumulate-rows
    %dw = tide.call pure "example::add_rows"(%a, %g) ... {in_place, out = "out", ...workspace = #tide.size<512>} ...
    ```
  }];
}

def LeaveStacksPass : Tide_Pass<"tide-leave-stacks"> {
  let summary = "Leave stacks of matrices on the host, and move one matrix at a time";
  let description = [{
    A plan fetches a weight on the host whole, ahead of its readers, and the experts of one layer can be larger
    than the device. If products with `groups` are all that read such a weight, they become remote. Each then
    fetches only the matrices that its rows meet, also when it runs in tiles.

    The product that makes the weight's gradient sends each matrix to the host, if the host's budget has room. It then runs whole.

    Nothing but the product itself hides those copies, so `--tide-plan` searches the graph with and without this pass.

    **Needs** a graph without stages, buffers or releases.

    ```mlir
    !x = tensor<64x8xf32>
    !w = tensor<4x8x8xf32>
    #groups = #tide.groups<count = 4, remote = "example::remote", workspace = <512>>
    tide.graph version 2 attributes {device = "t4"} {
      %x = tide.input 0 <[64, 8]> : !x
      %w = tide.input 1 host <[4, 8, 8]> : !w
      %y = tide.call pure "example::grouped"(%x, %w) layouts [#tide.layout<[64, 8]>]
          {rule = #tide.rule<product groups #groups>} : (!x, !w) -> !x
      tide.end_forward %y : !x
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-leave-stacks
    %y = tide.call pure "example::remote"(%x, %w) ...
    ```
  }];
}

def SequenceStepsPass : Tide_Pass<"tide-sequence-steps"> {
  let summary = "Run the steps of a summed loss one after another";
  let description = [{
    A sum of losses runs every forward before any backward, so all the steps' activations meet. Steps
    are the parts of forward that no activation connects, and that multiply by the same weights. If
    backward is linear in its scalar tangent, each step's backward moves into forward, right after that
    step. Backward then only scales the gradients. The pass records the count as `training_steps`.

    The last step runs first, so `random` calls would draw in another order. A graph that has any is
    rewritten only with `drawing`, and only if it has `free_draws`. `--tide-plan` does that ahead of the
    search, so that every budget gets the same numbers. For any other graph the result is one more form.

    **Needs** a graph without stages, buffers or releases.

    ```mlir
    !t = tensor<8x8xf32>
    !s = tensor<f32>
    #l = #tide.layout<[8, 8]>
    #n = #tide.layout<[]>
    #mm = #tide.rule<product linear [[0], [1]]>
    #sum = #tide.rule<other linear [[0, 1]]>
    tide.graph version 2 {
      %w = tide.input 0 <[8, 8]> : !t
      %x1 = tide.input 1 <[8, 8]> : !t
      %x2 = tide.input 2 <[8, 8]> : !t
      %h1 = tide.call pure "aten::mm"(%x1, %w) layouts [#l] {flops = #tide.size<1024>, rule = #mm} : (!t, !t) -> !t
      %h2 = tide.call pure "aten::mm"(%x2, %w) layouts [#l] {flops = #tide.size<1024>, rule = #mm} : (!t, !t) -> !t
      %l1 = tide.call pure "example::loss"(%h1) layouts [#n] : (!t) -> !s
      %l2 = tide.call pure "example::loss"(%h2) layouts [#n] : (!t) -> !s
      %y = tide.call pure "aten::add"(%l1, %l2) layouts [#n] : (!s, !s) -> !s
      tide.end_forward %y : !s
      %g = tide.tangent 0 <[]> : !s
      %d2 = tide.call pure "example::slope"(%g, %h2) layouts [#l] {rule = #mm} : (!s, !t) -> !t
      %d1 = tide.call pure "example::slope"(%g, %h1) layouts [#l] {rule = #mm} : (!s, !t) -> !t
      %dw = tide.call pure "aten::add"(%d2, %d1) layouts [#l] {rule = #sum} : (!t, !t) -> !t
      tide.gradient 0 is %dw : !t
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-sequence-steps
    %h2 = tide.call pure "aten::mm"(...
    %l2 = tide.call pure "example::loss"(%h2) ...
    %d2 = tide.call pure "example::slope"(%one, %h2) ...
    %h1 = tide.call pure "aten::mm"(...
    %l1 = tide.call pure "example::loss"(%h1) ...
    %d1 = tide.call pure "example::slope"(%one, %h1) ...
    %unscaled = tide.call pure "aten::add"(%d2, %d1) ...
    ...
    %g = tide.tangent 0 ...
    %dw = tide.kernel(%unscaled, %g) ...
    ```
  }];
  let options = [
    Option<"drawing", "drawing", "bool", "false",
           "Rewrite the graphs that have random calls, instead of those that have none">
  ];
}

def MergeProductsPass : Tide_StreamingPass<"tide-merge-products"> {
  let summary = "Keep only the first of two large products that are equal";
  let description = [{
    A custom backward may compute a product of forward again, and compare it with what forward picked.
    In two loops the two could round differently. Merged, they are one value, which `tide-tile` repeats
    with care.

    **Needs** a graph without stages, buffers or releases.

    ```mlir
    tide.graph version 2 {
      %x = tide.input 0 <[64, 8]> : tensor<64x8xf32>
      %w = tide.input 1 <[8, 256]> : tensor<8x256xf32>
      %h = tide.call pure "aten::mm"(%x, %w) layouts [#tide.layout<[64, 256]>]
          {out = "out", flops = #tide.size<262144>, rule = #tide.rule<product factors [<parallel [0, -1, 0]>]>}
          : (tensor<64x8xf32>, tensor<8x256xf32>) -> tensor<64x256xf32>
      %again = tide.call pure "aten::mm"(%x, %w) layouts [#tide.layout<[64, 256]>]
          {out = "out", flops = #tide.size<262144>, rule = #tide.rule<product factors [<parallel [0, -1, 0]>]>}
          : (tensor<64x8xf32>, tensor<8x256xf32>) -> tensor<64x256xf32>
      %y = tide.call pure "example::compare"(%h, %again) layouts [#tide.layout<[64]>]
          : (tensor<64x256xf32>, tensor<64x256xf32>) -> tensor<64xf32>
      tide.end_forward %y : tensor<64xf32>
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-merge-products=limit=4096
    %h = tide.call pure "aten::mm"(...
    %y = tide.call pure "example::compare"(%h, %h) ...
    ```
  }];
}

def JoinRowsPass : Tide_StreamingPass<"tide-join-rows"> {
  let summary = "Give the ops around a large product one loop over its rows";
  let description = [{
    A reshape or a slice of each sample would let a loop go only by samples. So the ops behind a large
    product work on all its rows, and the slice is taken from their small result.

    **Needs** a graph without stages, buffers or releases.

    ```mlir
    tide.graph version 2 {
      %x = tide.input 0 <[64, 8]> : tensor<64x8xf32>
      %w = tide.input 1 <[8, 256]> : tensor<8x256xf32>
      %h = tide.call pure "aten::mm"(%x, %w) layouts [#tide.layout<[64, 256]>]
          {out = "out", flops = #tide.size<262144>, rule = #tide.rule<product factors [<parallel [0, -1, 0]>]>}
          : (tensor<64x8xf32>, tensor<8x256xf32>) -> tensor<64x256xf32>
      %y = tide.kernel(%h) space <[2, 31, 256]> reducing [2] layouts [#tide.layout<[2, 31]>]
          : (tensor<64x256xf32>) -> tensor<2x31xf32> {
        %u = tide.load 0 at <[8192, 256, 1]> : f32
        %m = tide.reduce max %u : f32
        tide.store %m to 0 at <[31, 1, 0]> : f32
      }
      tide.end_forward %y : tensor<2x31xf32>
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-join-rows=limit=4096
    %all = tide.kernel(%h) space <[64, 256]> reducing [1] ...
    ...
    %y = tide.kernel(%all) space <[2, 31, 1]> ...
    ```
  }];
}

def CopyTransientsPass : Tide_RegionPass<"tide-copy-transients"> {
  let summary = "Copy a small transient input from which backward needs a large value";
  let description = [{
    Backward may not read a transient input, so nothing can be made again from one. A teacher's logits
    would then have to be saved whole. A copy of the input is far less to save.

    **Needs** a graph without stages, buffers or releases.

    ```mlir
    tide.graph version 2 {
      %x = tide.input 0 transient <[64, 8]> : tensor<64x8xf32>
      %w = tide.input 1 <[8, 256]> : tensor<8x256xf32>
      %h = tide.call pure "aten::mm"(%x, %w) layouts [#tide.layout<[64, 256]>]
          {out = "out", flops = #tide.size<262144>, rule = #tide.rule<product factors [<parallel [0, -1, 0]>]>}
          : (tensor<64x8xf32>, tensor<8x256xf32>) -> tensor<64x256xf32>
      %y = tide.kernel(%h) space <[64, 256]> reducing [1] layouts [#tide.layout<[64]>]
          : (tensor<64x256xf32>) -> tensor<64xf32> {
        %u = tide.load 0 at <[256, 1]> : f32
        %m = tide.reduce max %u : f32
        tide.store %m to 0 at <[1, 0]> : f32
      }
      tide.end_forward %y : tensor<64xf32>
      %g = tide.tangent 0 <[64]> : tensor<64xf32>
      %dw = tide.call pure "example::slope"(%g, %h) layouts [#tide.layout<[8, 256]>]
          : (tensor<64xf32>, tensor<64x256xf32>) -> tensor<8x256xf32>
      tide.gradient 1 is %dw : tensor<8x256xf32>
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-copy-transients=limit=4096
    %copy = tide.kernel(%x) space <[64, 8]> ...
    ...
    %h = tide.call pure "aten::mm"(%copy, %w) ...
    ```
  }];
}

def CopySlicesPass : Tide_StreamingPass<"tide-copy-slices"> {
  let summary = "Copy a thin slice of a large value for the call that reads it";
  let description = [{
    A call that cannot join a loop keeps all of a storage whole, even if it reads one column. A kernel
    that copies the column can join.

    **Needs** a graph without stages, buffers or releases.

    ```mlir
    tide.graph version 2 {
      %x = tide.input 0 <[64, 256]> : tensor<64x256xf32>
      %h = tide.call pure "aten::sin"(%x) layouts [#tide.layout<[64, 256]>]
          : (tensor<64x256xf32>) -> tensor<64x256xf32>
      %column = tide.view %h <[64] strides [256]> : tensor<64x256xf32> to tensor<64xf32>
      %y = tide.call pure "aten::cos"(%column) layouts [#tide.layout<[64]>] {out = "out"}
          : (tensor<64xf32>) -> tensor<64xf32>
      tide.end_forward %y : tensor<64xf32>
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-copy-slices=limit=4096
    %copy = tide.kernel(%h) space <[64]> ...
    ...
    %y = tide.call pure "aten::cos"(%copy) ...
    ```
  }];
}

def CopyInflatedPass : Tide_StreamingPass<"tide-copy-inflated"> {
  let summary = "Give each reader its own copy of a large value that is made from small ones";
  let description = [{
    An attention mask is generated from a few numbers for each token, and every layer reads it. With a
    copy of its own, each layer's loop can make the mask by tiles. Readers with no product between them
    share one copy.

    **Needs** a graph without stages, buffers or releases.

    ```mlir
    !t = tensor<64x256xf32>
    #l = #tide.layout<[64, 256]>
    tide.graph version 2 {
      %v = tide.input 0 <[256]> : tensor<256xf32>
      %mask = tide.kernel(%v) space <[64, 256]> layouts [#l] : (tensor<256xf32>) -> !t {
        %u = tide.load 0 at <[0, 1]> : f32
        tide.store %u to 0 at <[256, 1]> : f32
      }
      %a = tide.call pure "example::first"(%mask) layouts [#l]
          {flops = #tide.size<64>, rule = #tide.rule<attention>} : (!t) -> !t
      %b = tide.call pure "example::second"(%a, %mask) layouts [#l] : (!t, !t) -> !t
      tide.end_forward %b : !t
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-copy-inflated=limit=4096
    %a = tide.call pure "example::first"(%mask) ...
    %again = tide.kernel(%v) ...
    ...
    %b = tide.call pure "example::second"(%a, %again) ...
    ```
  }];
}

def AdvanceBackwardPass : Tide_RegionPass<"tide-advance-backward"> {
  let summary = "Run the head of backward within forward";
  let description = [{
    Streaming a loss would compute its logits twice, once in each direction. Where the ops around
    backward's first large values are linear in a scalar tangent, they move into forward and run for a
    tangent of one. Backward only scales their results. fp16 is left alone, since it needs the scale.
    With `held`, all of a long region's backward may move, so that each tile runs once, from end to end.

    **Needs** a graph without stages, buffers or releases.

    ```mlir
    tide.graph version 2 {
      %x = tide.input 0 <[64, 8]> : tensor<64x8xf32>
      %w = tide.input 1 <[8, 256]> : tensor<8x256xf32>
      %h = tide.call pure "aten::mm"(%x, %w) layouts [#tide.layout<[64, 256]>]
          {out = "out", flops = #tide.size<262144>, rule = #tide.rule<product factors [<parallel [0, -1, 0]>]>}
          : (tensor<64x8xf32>, tensor<8x256xf32>) -> tensor<64x256xf32>
      %y = tide.call pure "example::loss"(%h) layouts [#tide.layout<[]>] : (tensor<64x256xf32>) -> tensor<f32>
      tide.end_forward %y : tensor<f32>
      %g = tide.tangent 0 <[]> : tensor<f32>
      %dh = tide.kernel(%h, %g) space <[16384]> layouts [#tide.layout<[64, 256]>]
          : (tensor<64x256xf32>, tensor<f32>) -> tensor<64x256xf32> {
        %u = tide.load 0 at <[1]> : f32
        %t = tide.load 1 at <[0]> : f32
        %v = arith.mulf %u, %t : f32
        tide.store %v to 0 at <[1]> : f32
      }
      %xt = tide.view %x <[8, 64] strides [1, 8]> : tensor<64x8xf32> to tensor<8x64xf32>
      %dw = tide.call pure "aten::mm"(%xt, %dh) layouts [#tide.layout<[8, 256]>]
          {out = "out", rule = #tide.rule<product linear [[0], [1]] adding "aten::addmm">}
          : (tensor<8x64xf32>, tensor<64x256xf32>) -> tensor<8x256xf32>
      tide.gradient 1 is %dw : tensor<8x256xf32>
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-advance-backward=limit=4096
    %unscaled = tide.call pure "aten::mm"(...) -> tensor<8x256xf32>
    tide.end_forward ...
    %g = tide.tangent 0 ...
    %dw = tide.kernel(%unscaled, %g) ...
    ```
  }];
}

def TilePass : Tide_RegionPass<"tide-tile"> {
  let summary = "Run regions tile by tile, so that their large values are never whole";
  let description = [{
    No schedule peaks below its largest value, unless that value is never whole. Ops that cut the
    same large storages alike, by their indexing or by a call's factors, become a `tide.stream` with
    tiles of about `limit` elements. Backward's streams make forward's large values again instead of
    having them saved. Weight gradients are summed over the tiles in place, in fp32 at least. Random
    numbers do not depend on the tiling. An op that needs a finished sum or maximum over the tiles
    waits for a further pass, which makes the same tiles again.

    A copy may differ from its original in the last bit. Where it meets a value that forward picked
    from the original, such as a maximum, backward picks that value again from the copy. If it
    cannot, the original is saved.

    Regions end at the narrow values between blocks. With `held` they are long: they go on through
    those, and through sliding factors, and all that a tile holds at once has about `held` elements.

    **Needs** a graph without stages, buffers or releases.

    ```mlir
    tide.graph version 2 {
      %x = tide.input 0 <[64, 8]> : tensor<64x8xf32>
      %w = tide.input 1 <[8, 256]> : tensor<8x256xf32>
      %h = tide.call pure "aten::mm"(%x, %w) layouts [#tide.layout<[64, 256]>]
          {out = "out", flops = #tide.size<262144>, rule = #tide.rule<product factors [<parallel [0, -1, 0]>]>}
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
    // $ lowtide-opt --tide-tile=limit=4096
    %y = tide.stream(%x, %w) over <64> by 16 dims [0, -1, 0] ...
      tide.graph version 2 bounds [4, 16] ...
        ...
        %tile = tide.call pure "aten::mm"(...) ... -> tensor<16x256xf32>
        ...
        %maxima = tide.kernel(%tile) space <[16, 256]> reducing [1] ...
    ```
  }];
}

def TileWorkspacesPass : Tide_StreamingPass<"tide-tile-workspaces"> {
  let summary = "Give a call with a huge workspace a loop of its own";
  let description = [{
    A library's workspace can be several times the size of the call's operands. A call gets a loop if its
    workspace is over 1 GiB, and over two bytes for each element of the limit. The loop follows the
    parallel factor that shrinks the workspace most.

    **Needs** a graph without stages, buffers or releases.

    ```mlir
    !t = tensor<64x256xf32>
    #l = #tide.layout<[64, 256]>
    tide.graph version 2 {
      %x = tide.input 0 <[64, 256]> : !t
      %y = tide.call pure "example::hungry"(%x) layouts [#l]
          {workspace = #tide.size<4294967296>, rule = #tide.rule<other factors [<parallel [0, 0] fixed <0>>]>}
          : (!t) -> !t
      tide.end_forward %y : !t
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-tile-workspaces=limit=4096
    %y = tide.stream(%x) over <64> by 16 ...
    ```
  }];
}

def TileTemporariesPass : Tide_StreamingPass<"tide-tile-temporaries"> {
  let summary = "Make in tiles the copies that exist only for one call";
  let description = [{
    This pays at any limit. `tide-unfold-convolutions` marks its patches with `tide.unfolded`, and they are
    made 2^22 elements at a time. `tide-widen-calls` marks its casts with `tide.widened`, and their fp32
    sides are made in tiles that suit the device's speed.

    **Needs** a graph without stages, buffers or releases.

    ```mlir
    tide.graph version 2 {
      %x = tide.input 0 <[4096, 1024]> : tensor<4096x1024xf32>
      %patches = tide.kernel(%x) space <[4096, 4, 1024]> layouts [#tide.layout<[4096, 4096]>] {tide.unfolded}
          : (tensor<4096x1024xf32>) -> tensor<4096x4096xf32> {
        %u = tide.load 0 at <[1024, 0, 1]> : f32
        tide.store %u to 0 at <[4096, 1024, 1]> : f32
      }
      %y = tide.call pure "example::by_rows"(%patches) layouts [#tide.layout<[4096]>]
          {rule = #tide.rule<other factors [<parallel [0, 0]>]>} : (tensor<4096x4096xf32>) -> tensor<4096xf32>
      tide.end_forward %y : tensor<4096xf32>
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-tile-temporaries
    %y = tide.stream(%x) over <4096> by 1024 ...
    ```
  }];
}

def PlanTilesPass : Tide_Pass<"tide-plan-tiles"> {
  let summary = "Fuse the body of each loop, and give it its memory";
  let description = [{
    The body's peak becomes the loop's `workspace`. A short body is not searched: its order is good as
    it is, and a smaller tile beats recomputing in it. That of a long region is marked with the
    `tide.share` of its peak that it should keep to, and makes values again to come near that.

    **Needs** a graph without stages, buffers or releases.

    ```mlir
    tide.graph version 2 {
      %x = tide.input 0 <[64, 8]> : tensor<64x8xf32>
      %w = tide.input 1 <[8, 256]> : tensor<8x256xf32>
      %h = tide.call pure "aten::mm"(%x, %w) layouts [#tide.layout<[64, 256]>]
          {out = "out", flops = #tide.size<262144>, rule = #tide.rule<product factors [<parallel [0, -1, 0]>]>}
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
    // $ lowtide-opt --tide-tile=limit=4096 --tide-plan-tiles
    %y = tide.stream(%x, %w) over <64> by 16 ... {workspace = 16384 : i64} ...
    ```
  }];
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
    #mm = #tide.rule<product adding "aten::addmm">
    tide.graph version 2 {
      %w = tide.input 0 <[8, 8]> : !t
      %x = tide.input 1 <[8, 8]> : !t
      tide.end_forward %w : !t
      %g = tide.tangent 0 <[8, 8]> : !t
      %a = tide.call pure "aten::mm"(%g, %w) layouts [#l] {out = "out", rule = #mm}
          : (!t, !t) -> !t
      %b = tide.call pure "aten::mm"(%g, %x) layouts [#l] {out = "out", rule = #mm}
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
    %dw = tide.call pure "aten::addmm"(%a, %g, %x) ... {in_place, out = "out", ...} ...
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
    tide.graph version 2 {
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
    tide.graph version 2 {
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
    tide.graph version 2 {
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
    tide.graph version 2 {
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
    tide.graph version 2 {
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

def RematerializePass : Tide_Pass<"tide-rematerialize"> {
  let summary = "Reorder and recompute as the schedule that tide-search picked says";
  let description = [{
    A value that is cheap to make and long to keep is better freed and made again. This pass writes
    the graph in the order of a schedule. A value may be recomputed many times, and one result of a
    kernel is recomputed by the slice of the kernel that it needs. Calls with effects, readers of
    written or transient inputs, and the ops that finish gradients run once and keep their order.

    **Needs** `tide-search` around it, which gives it the schedule that the budget picked.

    ```mlir
    !t = tensor<64xf32>
    #l = #tide.layout<[64]>
    tide.graph version 2 {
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
    // $ lowtide-opt --tide-search=budget=768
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
    tide.graph version 2 {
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
    tide.graph version 2 {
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
    tide.graph version 2 attributes {device = "t4", tide.ceiling = 1024} {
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
    tide.graph version 2 {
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
    tide.graph version 2 {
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
    tide.graph version 2 attributes {peak_bytes = 512 : i64} {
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
    tide.graph version 2 {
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
    tide.graph version 2 {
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
