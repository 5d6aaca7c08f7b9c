//===- TideOps.td - The ops of the tide dialect ---------------------------===//

#ifndef LOWTIDE_DIALECT_TIDEOPS_TD
#define LOWTIDE_DIALECT_TIDEOPS_TD

include "lowtide/Dialect/TideBase.td"
include "mlir/IR/OpAsmInterface.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

class Tide_Op<string mnemonic, list<Trait> traits = []> : Op<Tide_Dialect, mnemonic, traits>;
class Tide_GraphLevelOp<string mnemonic, list<Trait> traits = []>
    : Tide_Op<mnemonic, traits # [HasParent<"GraphOp">]>;
class Tide_KernelLevelOp<string mnemonic, list<Trait> traits = []>
    : Tide_Op<mnemonic, traits # [HasParent<"KernelOp">]>;

def Tide_Position : ConfinedAttr<I32Attr, [IntNonNegative, IntMaxValue<1048576>]>;
def Tide_Bytes : ConfinedAttr<I64Attr, [IntNonNegative, IntMaxValue<70368744177664>]>;
def Tide_Scalar : AnyTypeOf<[I1, I8, I16, I32, I64, BF16, F16, F32, F64]>;

//===----------------------------------------------------------------------===//
// The graph and its edges
//===----------------------------------------------------------------------===//

def Tide_GraphOp : Tide_Op<"graph", [IsolatedFromAbove, NoTerminator, SingleBlock, NoRegionArguments]> {
  let summary = "One training step";
  let description = [{
    `version` is the version of the graph format. An earlier one is upgraded as it is read.
    `bounds` gives the largest value of each symbol
    `s0`, `s1`, ...; the least is 1. Each of `products`, such as `s0 * s1`, is at most its entry in
    `product_bounds`. So a plan for batches of one token count is no larger than one such batch needs.

    `device` names the cost model and the target. `rates` replaces
    some of that device's rates by measured ones: `bytes`, `scalar_ops`, `flops`, `half_flops`,
    `convolution_flops`, `attention_flops`, `eager_flops`, `eager_attention_flops`,
    `eager_randoms` and `link_bytes`, each per second.
    `library_bytes` is what libraries hold outside the plan. It
    counts against a budget, and is no part of `peak_bytes`. `host_budget` is the pinned memory to
    which a GPU's plan may move values, and `host_bytes` how much of it the plan takes.

    With `free_draws`, the `random` calls may draw in any order.

    The `eager_` attributes describe the same step in eager PyTorch: its peak, and the operators,
    bytes and random numbers of all that is not a `tide.call`. The budgets `auto` and `lean` are
    relative to them. `eager_profile` is what eager holds at even intervals through the step, and
    `training_steps` how many steps were captured together; only reports read those two.

    An op with `tide.absent` makes the zeros that stand for a gradient which autograd never computes.

    Planning records `peak_bytes`, `seconds`, `eager_seconds` and, for a size, `budget_bytes`. The
    `frontier_` attributes list all the plans that a budget chooses among, fastest first: the budget
    that each needs, its time, and the bytes that it saves for backward.

    ```mlir
    tide.graph version 2 bounds [512] {
      %x = tide.input 0 <[s0, 8]> : tensor<?x8xf32>
      tide.end_forward %x : tensor<?x8xf32>
    }
    ```
  }];
  let arguments = (ins
    I32Attr:$version,
    DefaultValuedAttr<DenseI64ArrayAttr, "{}">:$bounds,
    OptionalAttr<TypedArrayAttrBase<Tide_SizeAttr, "a list of sizes">>:$products,
    DefaultValuedAttr<DenseI64ArrayAttr, "{}">:$product_bounds,
    DefaultValuedStrAttr<StrAttr, "host">:$device,
    OptionalAttr<DictionaryAttr>:$rates,
    DefaultValuedAttr<Tide_Bytes, "0">:$library_bytes,
    OptionalAttr<Tide_SizeAttr>:$eager_peak,
    OptionalAttr<Tide_SizeAttr>:$eager_bytes,
    OptionalAttr<Tide_SizeAttr>:$eager_randoms,
    OptionalAttr<Tide_Bytes>:$eager_launches,
    OptionalAttr<DenseI64ArrayAttr>:$eager_profile,
    OptionalAttr<F64Attr>:$eager_seconds,
    OptionalAttr<Tide_Position>:$training_steps,
    OptionalAttr<Tide_Bytes>:$budget_bytes,
    OptionalAttr<Tide_Bytes>:$peak_bytes,
    OptionalAttr<F64Attr>:$seconds,
    OptionalAttr<DenseI64ArrayAttr>:$frontier_bytes,
    OptionalAttr<DenseF64ArrayAttr>:$frontier_seconds,
    OptionalAttr<DenseI64ArrayAttr>:$frontier_saved,
    UnitAttr:$free_draws,
    OptionalAttr<Tide_Bytes>:$host_budget,
    OptionalAttr<Tide_Bytes>:$host_bytes);
  let regions = (region SizedRegion<1>:$region);
  let hasCustomAssemblyFormat = 1;
  let hasVerifier = 1;
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{
    /// The most that `size` can be.
    int64_t bound(const Size &size) { return size.upperBound(getBounds(), listProductBounds()); }
    std::vector<ProductBound> listProductBounds();
    /// How many times its even share of `amount` one of `units` can take. A sample of a batch can
    /// be longer than the bound of all tokens over that of the samples.
    double getSkew(const Size &amount, const Size &units);
    EndForwardOp getEndForward();
  }];
}

def Tide_InputOp : Tide_GraphLevelOp<"input"> {
  let summary = "A weight, a buffer or an argument";
  let description = [{
    A `donated` input is the plan's to overwrite once it is dead. No other is changed, except by
    `tide.write`. The caller may change a `transient` input once forward ends, so backward never
    reads it, not even to recompute. A `host` input lies in pinned memory. A GPU can read it there,
    slowly, so planning fetches a copy ahead of its readers.
  }];
  let arguments = (ins Tide_Position:$index, Tide_LayoutAttr:$layout, UnitAttr:$donated,
                       UnitAttr:$transient, UnitAttr:$host);
  let results = (outs AnyRankedTensor:$result);
  let assemblyFormat = [{
    $index (`donated` $donated^)? (`transient` $transient^)? (`host` $host^)? $layout attr-dict
    `:` type($result)
  }];
}

def Tide_WriteOp : Tide_GraphLevelOp<"write", [AllTypesMatch<["source", "target"]>]> {
  let summary = "Stores a new value into an input";
  let description = [{
    This is how forward updates state such as running statistics. Nothing may compute from the
    input afterwards, so no recomputation can see the wrong value.
  }];
  let arguments = (ins AnyRankedTensor:$source, AnyRankedTensor:$target);
  let assemblyFormat = "$source `to` $target attr-dict `:` type($target)";
}

def Tide_EndForwardOp : Tide_GraphLevelOp<"end_forward"> {
  let summary = "Returns the outputs of forward";
  let description = [{
    Whatever is live across this op is the state saved for backward. `kept` lists the outputs that
    the caller holds until backward ends. Those count until then, and nothing overwrites them.
  }];
  let arguments = (ins Variadic<AnyRankedTensor>:$outputs,
                       DefaultValuedAttr<DenseI64ArrayAttr, "{}">:$kept);
  let assemblyFormat = "attr-dict `` custom<Outputs>($outputs, type($outputs))";
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// The storages of the outputs that are `kept`, without those that are inputs.
    llvm::SmallVector<mlir::Value> getKeptStorages();
  }];
}

def Tide_TangentOp : Tide_GraphLevelOp<"tangent"> {
  let summary = "The gradient that arrives for an output";
  let description = [{
    Tangents come first in backward. An output without one is not differentiated by this graph.
    A `relaid` one may arrive in another layout. The executor then copies it, so it counts twice
    for a moment.
  }];
  let arguments = (ins Tide_Position:$index, Tide_LayoutAttr:$layout, UnitAttr:$relaid);
  let results = (outs AnyRankedTensor:$result);
  let assemblyFormat = "$index (`relaid` $relaid^)? $layout attr-dict `:` type($result)";
}

def Tide_GradientOp : Tide_GraphLevelOp<"gradient"> {
  let summary = "Hands over the gradient of an input";
  let description = [{
    The caller may keep and change it, so it must be computed in backward and share its storage
    with no other gradient. It counts until backward ends, unless it is `consumed`: then the caller
    applies it and lets it go when its stage ends. `workspace` is what applying it takes, as the
    temporaries of an optimizer do.
  }];
  let arguments = (ins Tide_Position:$index, AnyRankedTensor:$value, UnitAttr:$consumed,
                       DefaultValuedAttr<Tide_Bytes, "0">:$workspace);
  let assemblyFormat = "$index (`consumed` $consumed^)? `is` $value attr-dict `:` type($value)";
}

def Tide_IgnoredRowsOp : Tide_GraphLevelOp<"ignored_rows"> {
  let summary = "Promises that many labels have the value that a loss ignores";
  let description = [{
    At most `kept` of the `labels` differ from `ignored`, and `kept` is no more than their number. It
    is usually a symbol, which the caller finds by counting ahead of each call. `tide-skip-rows` uses
    the promise and removes it.

    ```mlir
    tide.ignored_rows %labels equal -100 but <s0> : tensor<512xi64>
    ```
  }];
  let arguments = (ins 1DTensorOf<[I64]>:$labels, I64Attr:$ignored, Tide_SizeAttr:$kept);
  let assemblyFormat = "$labels `equal` $ignored `but` $kept attr-dict `:` type($labels)";
}

def Tide_EndStageOp : Tide_GraphLevelOp<"end_stage"> {
  let summary = "Pauses backward so that the caller takes the gradients so far";
  let assemblyFormat = "attr-dict";
}

//===----------------------------------------------------------------------===//
// Repeated layers
//===----------------------------------------------------------------------===//

def Tide_LayerOp : Tide_Op<"layer"> {
  let summary = "One run of a layer, which may repeat";
  let description = [{
    The first run of a `name` has the layer's ops as its body, with an argument for each operand.
    Later runs have none, and take the same types. A layer's forward and its backward are two layers,
    and the first yields what the second reads. A layer holds no other layer.

    Each `tide.random` in the body draws from its own stream plus `first_stream`. The name in the
    location of each op there is appended to the name in the location of the run. Both locations must be
    written out, or be aliases that are defined above the graph.

    The tools replace each run by the body's ops as they read a graph, and then verify it. So kernels
    and loops cross from one run into the next, and a plan may treat each run differently.

    ```mlir
    %h = tide.layer "block"(%x, %w0) : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32> {
    ^bb0(%in: tensor<4x4xf32>, %w: tensor<4x4xf32>):
      %out = tide.call pure "aten::mm"(%in, %w) layouts [#tide.layout<[4, 4]>]
          : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32> loc(".linear")
      tide.yield %out : tensor<4x4xf32>
    } loc("blocks.0")
    %y = tide.layer "block"(%h, %w1) : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
        loc("blocks.1")
    ```
  }];
  let arguments = (ins StrAttr:$name, Variadic<AnyRankedTensor>:$inputs,
                       DefaultValuedAttr<Tide_Position, "0">:$first_stream);
  let results = (outs Variadic<AnyRankedTensor>:$results);
  let regions = (region MaxSizedRegion<1>:$body);
  let assemblyFormat = [{
    $name `(` $inputs `)` attr-dict `:` functional-type($inputs, $results) ($body^)?
  }];
}

def Tide_YieldOp : Tide_Op<"yield", [Terminator, HasParent<"LayerOp">]> {
  let summary = "Ends a layer with its results";
  let arguments = (ins Variadic<AnyRankedTensor>:$values);
  let assemblyFormat = "attr-dict ($values^ `:` type($values))?";
}

//===----------------------------------------------------------------------===//
// Values
//===----------------------------------------------------------------------===//

def Tide_ViewOp : Tide_GraphLevelOp<"view", [Pure]> {
  let summary = "Another layout of the same storage";
  let description = [{
    Reshapes, transposes, slices and broadcasts are all views. The layout is relative to the
    storage, not to `source`.
  }];
  let arguments = (ins AnyRankedTensor:$source, Tide_LayoutAttr:$layout);
  let results = (outs AnyRankedTensor:$result);
  let assemblyFormat = "$source $layout attr-dict `:` type($source) `to` type($result)";
}

def Tide_EmptyOp : Tide_GraphLevelOp<"empty", [Pure]> {
  let summary = "Gives a result of `linalg.generic` its layout";
  let description = "A reduction into it starts from the identity of its combiner.";
  let arguments = (ins Tide_LayoutAttr:$layout);
  let results = (outs AnyRankedTensor:$result);
  let assemblyFormat = "$layout attr-dict `:` type($result)";
}

def Tide_PadOp : Tide_GraphLevelOp<"pad", [Pure, SameOperandsAndResultElementType]> {
  let summary = "Places a tensor at position `low` among zeros";
  let arguments = (ins RankedTensorOf<[Tide_Scalar]>:$source, Tide_SizesAttr:$low,
                       Tide_LayoutAttr:$layout);
  let results = (outs AnyRankedTensor:$result);
  let assemblyFormat = "$source `low` $low `in` $layout attr-dict `:` type($source) `to` type($result)";
}

def Tide_CallOp : Tide_GraphLevelOp<"call", [AttrSizedOperandSegments, Tide_ComputeOpInterface]> {
  let summary = "Calls a library operator";
  let description = [{
    `callee` is a PyTorch operator and its overload. `arguments` lists all its arguments in schema
    order, with `unit` for None; without it they are the operands. A tensor may stand for a number.
    `out` names an overload that
    writes into given memory. Without one the call allocates its results, and the plan adopts them.
    `positions` places the results among the operator's own, when some of those are not needed.
    An operator that changes its arguments is given copies, which follow its own results.

    Its `rule` says what kind of work its `flops` are, and how it may run in pieces.
    The result of an `in_place` call may take the memory of its first operand.
    `index_limit` promises that every element of an i64 result is below it, and not negative.

    A `pending` call, such as a collective, returns before it has finished. Only the `ordered` call
    that waits for it may read its results, and that one keeps its operands alive by taking them too.

    A call that `defines` symbol `s` finds a size that depends on data. Its first result has a
    dimension of `s - 1`, and `s` is set from that when the call returns. The call is `ordered` and
    allocates its results. Nothing before it may use `s`.

    | Effect | Recomputed | Dropped if unused |
    |---|---|---|
    | `pure` | yes | yes |
    | `opaque` | no | yes |
    | `random`, `ordered` | no | no |

    ```mlir
    %c = tide.call pure "aten::mm"(%a, %b) layouts [#tide.layout<[4, 4]>]
           {out = "out", flops = #tide.size<256>, rule = #tide.rule<product>}
           : (tensor<4x8xf32>, tensor<8x4xf32>) -> tensor<4x4xf32>
    ```
  }];
  let arguments = (ins
    Tide_Effect:$effect,
    StrAttr:$callee,
    Variadic<AnyRankedTensor>:$inputs,
    Variadic<Tide_BufferType>:$buffers,
    Tide_LayoutArrayAttr:$layouts,
    OptionalAttr<ArrayAttr>:$arguments,
    OptionalAttr<DenseI32ArrayAttr>:$positions,
    OptionalAttr<StrAttr>:$out,
    OptionalAttr<Tide_SizeAttr>:$flops,
    OptionalAttr<Tide_SizeAttr>:$workspace,
    OptionalAttr<Tide_RuleAttr>:$rule,
    UnitAttr:$in_place,
    OptionalAttr<Tide_SizeAttr>:$index_limit,
    UnitAttr:$pending,
    OptionalAttr<Tide_Position>:$defines);
  let results = (outs Variadic<AnyRankedTensor>:$results);
  let assemblyFormat = [{
    $effect $callee `(` $inputs `)` (`into` `(` $buffers^ `)`)? `layouts` $layouts attr-dict
    `:` functional-type($inputs, $results)
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    bool isRepeatable() { return getEffect() == Effect::Pure; }
    bool allocatesResults() { return !getOut(); }
    /// Its rule, or else one that says nothing.
    RuleAttr describe();
    bool canRunInPieces() { return isRepeatable() && !describe().getFactors().empty(); }
    /// Whether only the order of its additions keeps it from being repeated, so that a loop may hold it.
    bool races();
    /// The tensor whose matrices are its `groups`, or null.
    mlir::Value getStack();
    /// Its operands, and then its results.
    llvm::SmallVector<mlir::Value> getTensors();
    Size getScratch() { return getWorkspaceAttr() ? getWorkspaceAttr().getValue() : Size(); }
  }];
}

def Tide_KernelOp : Tide_GraphLevelOp<"kernel", [
    AttrSizedOperandSegments, IsolatedFromAbove, NoTerminator, SingleBlock, NoRegionArguments,
    Tide_ComputeOpInterface]> {
  let summary = "A fused loop nest";
  let description = [{
    The body is a scalar program for one point of `space`. `tide.reduce` combines a value over the
    `reducing` dimensions, and later ops may use the result at every point, so one kernel can be a
    softmax or a norm. The operands are whole storages. The last dimension is the one to vectorize.

    ```mlir
    %y = tide.kernel(%x) space <[4, 8]> reducing [1] layouts [#tide.layout<[4, 8]>]
           : (tensor<4x8xf32>) -> tensor<4x8xf32> {
      %v = tide.load 0 at <[8, 1]> : f32
      %m = tide.reduce max %v : f32
      %d = arith.subf %v, %m : f32
      tide.store %d to 0 at <[8, 1]> : f32
    }
    ```
  }];
  let arguments = (ins
    Variadic<AnyRankedTensor>:$inputs,
    Variadic<Tide_BufferType>:$buffers,
    Tide_SizesAttr:$space,
    DefaultValuedAttr<DenseI32ArrayAttr, "{}">:$reducing,
    Tide_LayoutArrayAttr:$layouts);
  let results = (outs Variadic<AnyRankedTensor>:$results);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = [{
    `(` $inputs `)` (`into` `(` $buffers^ `)`)? `space` $space (`reducing` $reducing^)?
    `layouts` $layouts attr-dict `:` functional-type($inputs, $results) $region
  }];
  let extraClassDeclaration = [{
    bool isRepeatable() { return true; }
    bool allocatesResults() { return false; }
    Size getScratch() { return 0; }
  }];
}

def Tide_StreamOp : Tide_GraphLevelOp<"stream", [
    AttrSizedOperandSegments, IsolatedFromAbove, NoTerminator, SingleBlock, NoRegionArguments,
    Tide_ComputeOpInterface]> {
  let summary = "Runs a graph once for each tile";
  let description = [{
    `dims` gives the dimension to cut for each operand and then each result. Every such dimension
    is divided into `units` equal parts, and a tile is the next `tile` of those, or what is left.
    An operand with -1 is passed whole. A result with -1 starts as zeros, and is updated by each tile.

    The graph has an input for each operand and each result, and stores into the latter. Two more
    symbols follow the outer ones: the number of the tile, from 1, and the units in it. `workspace`
    is at least the graph's peak. The graph may hold streams in turn, but theirs may not.

    ```mlir
    %y = tide.stream(%x) over <64> by 16 dims [0, 0] layouts [#tide.layout<[64, 8]>]
        : (tensor<64x8xf32>) -> tensor<64x8xf32> {
      tide.graph version 2 bounds [4, 16] {
        %from = tide.input 0 <[16, 8]> : tensor<16x8xf32>
        %to = tide.input 1 <[16, 8]> : tensor<16x8xf32>
        tide.write %from to %to : tensor<16x8xf32>
        tide.end_forward
      }
    }
    ```
  }];
  let arguments = (ins
    Variadic<AnyRankedTensor>:$inputs,
    Variadic<Tide_BufferType>:$buffers,
    Tide_SizeAttr:$units,
    Tide_Bytes:$tile,
    DenseI32ArrayAttr:$dims,
    Tide_LayoutArrayAttr:$layouts,
    DefaultValuedAttr<Tide_Bytes, "0">:$workspace);
  let results = (outs Variadic<AnyRankedTensor>:$results);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = [{
    `(` $inputs `)` (`into` `(` $buffers^ `)`)? `over` $units `by` $tile `dims` $dims
    `layouts` $layouts attr-dict `:` functional-type($inputs, $results) $region
  }];
  let extraClassDeclaration = [{
    bool isRepeatable();
    bool allocatesResults() { return false; }
    Size getScratch() { return static_cast<int64_t>(getWorkspace()); }
    GraphOp getGraph();
    /// The operands, and then the results.
    mlir::Value getEdge(size_t index);
    /// The units in a tile, as the graph of a stream among `numSymbols` outer symbols spells them.
    static Size getCount(const Size &units, int64_t tile, size_t numSymbols);
  }];
}

def Tide_CopyOp : Tide_GraphLevelOp<"copy", [AttrSizedOperandSegments, Tide_ComputeOpInterface]> {
  let summary = "Starts to copy a storage between the device and the host";
  let description = [{
    The copy runs beside the ops that follow, until its `tide.wait`. Nothing else may read the
    result before then, and the wait comes before forward or backward ends. A result on the host
    can only be copied back.

    ```mlir
    %away = tide.copy to_host(%x) layouts [#tide.layout<[64]>] : (tensor<64xf32>) -> tensor<64xf32>
    tide.wait %away from %x : tensor<64xf32>
    ```
  }];
  let arguments = (ins
    Tide_Direction:$direction,
    Variadic<AnyRankedTensor>:$inputs,
    Variadic<Tide_BufferType>:$buffers,
    Tide_LayoutArrayAttr:$layouts);
  let results = (outs AnyRankedTensor:$result);
  let assemblyFormat = [{
    $direction `(` $inputs `)` (`into` `(` $buffers^ `)`)? `layouts` $layouts attr-dict
    `:` functional-type($inputs, $result)
  }];
  let extraClassDeclaration = [{
    bool isRepeatable() { return true; }
    bool allocatesResults() { return false; }
    Size getScratch() { return 0; }
    bool isToHost() { return getDirection() == Direction::ToHost; }
  }];
}

def Tide_WaitOp : Tide_GraphLevelOp<"wait", [AllTypesMatch<["copied", "source"]>]> {
  let summary = "Ends a copy";
  let description = "It reads both ends of the copy, so both keep their memory until then.";
  let arguments = (ins AnyRankedTensor:$copied, AnyRankedTensor:$source);
  let assemblyFormat = "$copied `from` $source attr-dict `:` type($copied)";
}

//===----------------------------------------------------------------------===//
// Scalars, in the body of a kernel or a linalg.generic
//===----------------------------------------------------------------------===//

def Tide_IndexOp : Tide_Op<"index", [Pure]> {
  let summary = "A linear function of the loop indices and the symbols";
  let arguments = (ins Tide_LinearAttr:$at);
  let results = (outs I64:$result);
  let assemblyFormat = "$at attr-dict";
}

def Tide_RandomOp : Tide_Op<"random", [Pure]> {
  let summary = "A uniform number in [0, 1)";
  let description = [{
    For position `i` it is the top 24 bits of word `i % 4` of Philox4x32-10, keyed by the seed of
    the call, at the counter (`i / 4`, `stream`). So `stream` numbers a random sequence, and has
    nothing to do with `tide.stream`. The op has no state, so recomputing it, in any loop order
    and on any target, gives the same number.

    A `coarse` one has 16 bits, and so takes half the work. It is half `i % 2`, the low one first,
    of the word for position `i / 2`.
  }];
  let arguments = (ins Tide_Position:$stream, Tide_LinearAttr:$at, UnitAttr:$coarse);
  let results = (outs F32:$result);
  let assemblyFormat = "$stream `at` $at (`coarse` $coarse^)? attr-dict";
}

def Tide_LoadOp : Tide_KernelLevelOp<"load", [Pure]> {
  let summary = "Reads an element of a kernel's operand, or zero where `mask` is false";
  let arguments = (ins Tide_Position:$input, Tide_LinearAttr:$at, Optional<I1>:$mask);
  let results = (outs Tide_Scalar:$result);
  let assemblyFormat = "$input `at` $at (`if` $mask^)? attr-dict `:` type($result)";
}

def Tide_GatherOp : Tide_KernelLevelOp<"gather", [Pure]> {
  let summary = "Reads an element at a place that the kernel has computed";
  let description = [{
    It is a `tide.load` of the element `position * step` after `at`. `mask` must be false wherever that
    lies outside the operand.
  }];
  let arguments = (ins Tide_Position:$input, Tide_LinearAttr:$at, I1:$mask, I64:$position,
                       Tide_SizeAttr:$step);
  let results = (outs Tide_Scalar:$result);
  let assemblyFormat = [{
    $input `at` $at `plus` $position `times` $step `if` $mask attr-dict `:` type($result)
  }];
}

def Tide_ReduceOp : Tide_KernelLevelOp<"reduce", [Pure, SameOperandsAndResultType]> {
  let summary = "Combines a value over the reducing dimensions";
  let description = "`max` and `min` propagate NaN, and treat integers as signed.";
  let arguments = (ins Tide_Combiner:$combiner, AnyTypeOf<[I32, I64, F32, F64]>:$value);
  let results = (outs AnyTypeOf<[I32, I64, F32, F64]>:$result);
  let assemblyFormat = "$combiner $value attr-dict `:` type($result)";
}

def Tide_StoreOp : Tide_KernelLevelOp<"store"> {
  let summary = "Writes an element of a kernel's result";
  let arguments = (ins Tide_Scalar:$value, Tide_Position:$output, Tide_LinearAttr:$at);
  let assemblyFormat = "$value `to` $output `at` $at attr-dict `:` type($value)";
}

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

def Tide_BufferOp : Tide_GraphLevelOp<"buffer"> {
  let summary = "Memory for one tensor, or for several in turn";
  let description = [{
    An `arena` buffer becomes a `tide.slot`. An `owned` one escapes to the caller, so it is an
    allocation of its own. An `adopted` one is allocated by the call that first fills it. A
    `host` one is pinned memory, and becomes a slot in a segment on the host.
  }];
  let arguments = (ins Tide_Ownership:$ownership, Tide_SizeAttr:$bytes);
  let results = (outs Tide_BufferType:$result);
  let assemblyFormat = "$ownership $bytes attr-dict";
}

def Tide_DonateOp : Tide_GraphLevelOp<"donate"> {
  let summary = "The memory of an input, as a buffer";
  let arguments = (ins AnyRankedTensor:$input);
  let results = (outs Tide_BufferType:$result);
  let assemblyFormat = "$input attr-dict `:` type($input)";
}

def Tide_SegmentOp : Tide_GraphLevelOp<"segment"> {
  let summary = "Allocates a part of the arena";
  let arguments = (ins Tide_Bytes:$bytes, UnitAttr:$host);
  let results = (outs Tide_SegmentType:$result);
  let assemblyFormat = "(`host` $host^)? $bytes attr-dict";
}

def Tide_SlotOp : Tide_GraphLevelOp<"slot"> {
  let summary = "A buffer at a static offset in a segment";
  let arguments = (ins Tide_SegmentType:$segment, Tide_Bytes:$offset, Tide_SizeAttr:$bytes);
  let results = (outs Tide_BufferType:$result);
  let assemblyFormat = "$segment `offset` $offset `bytes` $bytes attr-dict";
}

def Tide_ReleaseOp : Tide_GraphLevelOp<"release"> {
  let summary = "Gives up a buffer, a segment, an input or a tangent";
  let arguments = (ins AnyTypeOf<[AnyRankedTensor, Tide_BufferType, Tide_SegmentType]>:$subject);
  let assemblyFormat = "$subject attr-dict `:` type($subject)";
}

#endif // LOWTIDE_DIALECT_TIDEOPS_TD
