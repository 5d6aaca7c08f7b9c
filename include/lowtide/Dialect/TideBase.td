//===- TideBase.td - The tide dialect, its attributes and its types -------===//

#ifndef LOWTIDE_DIALECT_TIDEBASE_TD
#define LOWTIDE_DIALECT_TIDEBASE_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"

def Tide_Dialect : Dialect {
  let name = "tide";
  let cppNamespace = "::lowtide::tide";
  let summary = "Training graphs and their memory plans";
  let description = [{
    A `tide.graph` is one training step in execution order: forward, `tide.end_forward`, then
    backward. Tensors stay SSA values throughout. Planning adds where each one lives, so a plan
    can always be checked against the values that it claims to hold.
  }];
  let dependentDialects = [
    "::mlir::arith::ArithDialect", "::mlir::linalg::LinalgDialect", "::mlir::math::MathDialect"
  ];
  let useDefaultAttributePrinterParser = 1;
  let useDefaultTypePrinterParser = 1;
}

let cppNamespace = "::lowtide::tide" in {
  def Tide_Effect : I32EnumAttr<"Effect", "what a call does besides computing its results", [
    I32EnumAttrCase<"Pure", 0, "pure">,
    I32EnumAttrCase<"Opaque", 1, "opaque">,
    I32EnumAttrCase<"Random", 2, "random">,
    I32EnumAttrCase<"Ordered", 3, "ordered">
  ]>;

  def Tide_CallKind : I32EnumAttr<"CallKind", "what kind of work a call does", [
    I32EnumAttrCase<"Other", 0, "other">,
    I32EnumAttrCase<"Product", 1, "product">,
    I32EnumAttrCase<"Convolution", 2, "convolution">,
    I32EnumAttrCase<"Attention", 3, "attention">
  ]>;

  def Tide_CallTraits : I32BitEnumAttr<"CallTraits", "what else decides a call's time", [
    I32BitEnumAttrCaseNone<"None", "none">,
    I32BitEnumAttrCaseBit<"Backward", 0, "backward">,
    I32BitEnumAttrCaseBit<"Tf32", 1, "tf32">,
    I32BitEnumAttrCaseBit<"Flash", 2, "flash">,
    I32BitEnumAttrCaseBit<"Efficient", 3, "efficient">,
    I32BitEnumAttrCaseBit<"Cudnn", 4, "cudnn">
  ]>;

  def Tide_FactorKind : I32EnumAttr<"FactorKind", "what a piece of a call touches", [
    I32EnumAttrCase<"Parallel", 0, "parallel">,
    I32EnumAttrCase<"Reduced", 1, "reduced">,
    I32EnumAttrCase<"Window", 2, "window">,
    I32EnumAttrCase<"Carried", 3, "carried">,
    I32EnumAttrCase<"Sliding", 4, "sliding">
  ]>;

  def Tide_FormKind : I32EnumAttr<"FormKind", "when a call takes another form", [
    I32EnumAttrCase<"Preferred", 0, "preferred">,
    I32EnumAttrCase<"Accepted", 1, "accepted">,
    I32EnumAttrCase<"Wide", 2, "wide">
  ]>;

  def Tide_ConvolutionRole : I32EnumAttr<"ConvolutionRole", "what a convolution computes", [
    I32EnumAttrCase<"Plain", 0, "plain">,
    I32EnumAttrCase<"Transposed", 1, "transposed">,
    I32EnumAttrCase<"Weights", 2, "weights">
  ]>;

  def Tide_IndexedRole : I32EnumAttr<"IndexedRole", "what a call does at its indices", [
    I32EnumAttrCase<"Read", 0, "read">,
    I32EnumAttrCase<"Add", 1, "add">,
    I32EnumAttrCase<"Take", 2, "take">,
    I32EnumAttrCase<"Along", 3, "along">
  ]>;

  def Tide_Combiner : I32EnumAttr<"Combiner", "how a reduction combines two values", [
    I32EnumAttrCase<"Add", 0, "add">,
    I32EnumAttrCase<"Max", 1, "max">,
    I32EnumAttrCase<"Min", 2, "min">
  ]>;

  def Tide_Ownership : I32EnumAttr<"Ownership", "who allocates a buffer", [
    I32EnumAttrCase<"Arena", 0, "arena">,
    I32EnumAttrCase<"Owned", 1, "owned">,
    I32EnumAttrCase<"Adopted", 2, "adopted">,
    I32EnumAttrCase<"Host", 3, "host">
  ]>;
  def Tide_Direction : I32EnumAttr<"Direction", "which way a copy goes", [
    I32EnumAttrCase<"ToHost", 0, "to_host">,
    I32EnumAttrCase<"ToDevice", 1, "to_device">
  ]>;
}

class Tide_ValueAttr<string name, string keyword, string type> : AttrDef<Tide_Dialect, name> {
  let mnemonic = keyword;
  let parameters = (ins AttrParameter<type, "", "const " # type # " &">:$value);
  let hasCustomAssemblyFormat = 1;
  let returnType = "const " # type # " &";
  let convertFromStorage = "$_self.getValue()";
  let constBuilderCall = "::lowtide::tide::" # name # "Attr::get($_builder.getContext(), $0)";
}

def Tide_SizeAttr : Tide_ValueAttr<"Size", "size", "::lowtide::Size"> {
  let summary = "A polynomial over the graph's symbols";
  let description = [{ For example `#tide.size<256 * s0 * s1 - 4>`. }];
  let returnType = "::lowtide::Size";
}

def Tide_SizesAttr : Tide_ValueAttr<"Sizes", "sizes", "::lowtide::Sizes"> {
  let summary = "A list of sizes";
  let description = [{ For example `#tide.sizes<[8, s0]>`. }];
}

def Tide_LayoutAttr : Tide_ValueAttr<"Layout", "layout", "::lowtide::Layout"> {
  let summary = "The sizes, strides and offset of a tensor in its storage";
  let description = [{
    For example `#tide.layout<[8, s0] strides [1, 8] offset 16>`, all counted in elements. Strides
    default to row-major and the offset to zero.
  }];
}

def Tide_LinearAttr : Tide_ValueAttr<"Linear", "linear", "::lowtide::Linear"> {
  let summary = "A linear function of the loop indices";
  let description = [{ `#tide.linear<[256, 1] offset 4>` is `256 * i + j + 4`. }];
}

def Tide_OperandAttr : AttrDef<Tide_Dialect, "Operand"> {
  let mnemonic = "operand";
  let summary = "Stands for a tensor operand among the arguments of a call";
  let parameters = (ins "unsigned":$index);
  let assemblyFormat = "`<` $index `>`";
}

def Tide_PieceAttr : AttrDef<Tide_Dialect, "Piece"> {
  let mnemonic = "piece";
  let summary = "The operator for a piece of a call that must know where it lies";
  let description = [{
    It takes the call's arguments, and then the index at which its piece starts. `flops` and
    `workspace` are those of all its pieces together. If it `rounds` otherwise than the whole call,
    only backward uses it. `adding` is an operator that takes a sum ahead of the piece's arguments, and
    adds the piece's one result to it through its `out` overload. The sum may be wider than the result.
  }];
  let parameters = (ins "::mlir::StringAttr":$callee, "SizeAttr":$flops, "SizeAttr":$workspace,
                        "bool":$rounds, OptionalParameter<"::mlir::StringAttr">:$adding);
  let assemblyFormat = "`<` struct(params) `>`";
}

def Tide_SlideAttr : AttrDef<Tide_Dialect, "Slide"> {
  let mnemonic = "slide";
  let summary = "The call for a strip of a call whose windows overlap";
  let description = [{
    `rows` has `[step, before, after]` for each operand and then each result. The strip of `n` steps
    from step `i` has the rows of a tensor from `step * i - before` up to `step * (i + n) + after`.
    An operand has zeros beyond its ends. A result has nothing `before`, and its rows `after` mean nothing.

    `callee` takes `arguments` with those strips for its operands, and then `i` if it is `placed`. Unless
    it is the call's own operator, it returns the call's results and no others. `workspace` is what all
    the strips take together, on top of the call's own. That holds for strips of at `least` so many steps.

    `<rows [[2, 1, 0], [0, 0, 0], [1, 0, 0]] ...>` is a convolution of three rows, with a stride of two.
  }];
  let parameters = (ins ArrayRefParameter<"::mlir::DenseI64ArrayAttr">:$rows,
                        "::mlir::StringAttr":$callee, "::mlir::ArrayAttr":$arguments,
                        "bool":$placed, "SizeAttr":$workspace,
                        DefaultValuedParameter<"int64_t", "0">:$least);
  let assemblyFormat = [{
    `<` `rows` ` ` `[` $rows `]` `callee` $callee `arguments` $arguments `placed` $placed
    `workspace` $workspace (`least` $least^)? `>`
  }];
}

def Tide_FactorAttr : AttrDef<Tide_Dialect, "Factor"> {
  let mnemonic = "factor";
  let summary = "One way in which a call may run in pieces";
  let description = [{
    For example `<reduced [1, 0, -1]>` is the depth of a matrix product. `dims` gives the dimension
    to cut in every operand and then in every result, or -1 for one that stays whole. Those
    dimensions have one size. In a call with `flops` some may have a multiple of that, as the heads
    that share a key do.

    | Kind | A piece of the call |
    |---|---|
    | `parallel` | Writes its own range of every result. |
    | `reduced` | Adds into each result that stays whole. |
    | `window` | Reads only a part of what stays whole, as causal attention does. It must know where it lies, so its `piece` stands in for the callee. |
    | `carried` | Takes the one result of the piece before as its first operand, as a scatter does. Both stay whole. It is the only way to cut an `opaque` call. |
    | `sliding` | Reads rows beyond its own, as a convolution does, so its dimensions may have any sizes. Its `slide` says which rows. It adds into each result that stays whole. |

    `fixed` is the part of the call's workspace that does not shrink with a piece. By default none does.
  }];
  let parameters = (ins EnumParameter<Tide_FactorKind>:$kind, "::mlir::DenseI32ArrayAttr":$dims,
                        OptionalParameter<"SizeAttr">:$fixed, OptionalParameter<"PieceAttr">:$piece,
                        OptionalParameter<"SlideAttr">:$slide);
  let builders = [
    AttrBuilder<(ins "FactorKind":$kind, "::mlir::DenseI32ArrayAttr":$dims,
                     CArg<"SizeAttr", "{}">:$fixed, CArg<"PieceAttr", "{}">:$piece), [{
      return $_get($_ctxt, kind, dims, fixed, piece, SlideAttr());
    }]>
  ];
  let assemblyFormat = [{
    `<` $kind $dims (`fixed` $fixed^)? (`piece` $piece^)? (`slide` $slide^)? `>`
  }];
}

def Tide_WindowAttr : AttrDef<Tide_Dialect, "Window"> {
  let mnemonic = "window";
  let summary = "How a convolution slides its weights over its input";
  let description = [{
    For example `<plain stride <[2, 2]> padding <[1, 1]> dilation <[1, 1]> groups 1>`. Activations have
    their samples first, then their channels, and then a dimension for each stride.

    | Role | Operands | Result |
    |---|---|---|
    | `plain` | The input, the weights, and perhaps a bias | The output |
    | `transposed` | The gradient of the output, the weights, and perhaps a bias | The gradient of the input |
    | `weights` | The gradient of the output, the input, and the weights | The gradient of the weights |

    `unfolded` is how long the same work takes as a product with the unfolded input, given as the
    FLOPs that a plain product does in that time.
  }];
  let parameters = (ins EnumParameter<Tide_ConvolutionRole>:$role, "SizesAttr":$stride,
                        "SizesAttr":$padding, "SizesAttr":$dilation, "int64_t":$groups,
                        OptionalParameter<"SizeAttr">:$unfolded);
  let assemblyFormat = [{
    `<` $role `stride` $stride `padding` $padding `dilation` $dilation `groups` $groups
    (`unfolded` $unfolded^)? `>`
  }];
}

def Tide_IndexedAttr : AttrDef<Tide_Dialect, "Indexed"> {
  let mnemonic = "indexed";
  let summary = "The places at which a call reads or adds";
  let description = [{
    `by` names an operand of indices for each of some neighbouring dimensions of the first operand. The
    first of those is `from`. An index that is out of bounds is an error.

    | Example | Is | A negative index |
    |---|---|---|
    | `<read [1, 2]>` | `x[i, j]` | Counts from the end |
    | `<add [1, 2]>` | The first operand, with the last one added at `[i, j]` | Counts from the end |
    | `<take [1] from 1>` | `x[:, i]` | Is an error |
    | `<along [1] from 1>` | `x.gather(1, i)` | Is an error |
  }];
  let parameters = (ins EnumParameter<Tide_IndexedRole>:$role, "::mlir::DenseI32ArrayAttr":$by,
                        DefaultValuedParameter<"unsigned", "0">:$from);
  let assemblyFormat = "`<` $role $by (`from` $from^)? `>`";
}

def Tide_GroupsAttr : AttrDef<Tide_Dialect, "Groups"> {
  let mnemonic = "groups";
  let summary = "How a product divides its rows among a stack of matrices";
  let description = [{
    The stack is the call's one operand or result of three dimensions. Each run of rows meets one of its
    matrices, as the tokens of a mixture meet their experts. So a tile of rows needs only a few of them.
    `count` is how many the call is expected to meet.

    `remote` is an operator for the same work on a stack that lies on the host. It moves one matrix at a
    time, and takes `workspace` on top of the call's own. It takes the arguments of the call, or those of a piece. If
    the stack is the result, it has an `out` overload. A call that `is_remote` has it for its callee.
  }];
  let parameters = (ins "int64_t":$count, "::mlir::StringAttr":$remote, "SizeAttr":$workspace,
                        DefaultValuedParameter<"bool", "false">:$is_remote);
  let assemblyFormat = "`<` struct(params) `>`";
}

def Tide_FormAttr : AttrDef<Tide_Dialect, "Form"> {
  let mnemonic = "form";
  let summary = "Other layouts or types in which a callee does the same work";
  let description = [{
    It has a layout for each operand and then each result, and the `flops`, `workspace` and rule that
    the call has with those.

    | Kind | The call takes it |
    |---|---|
    | `preferred` | Always, even if its operands must be copied. |
    | `accepted` | If an operand already lies that way. |
    | `wide` | If that is clearly faster or leaner. Each half becomes fp32. |
  }];
  let parameters = (ins EnumParameter<Tide_FormKind>:$kind, ArrayRefParameter<"LayoutAttr">:$layouts,
                        "SizeAttr":$flops, "SizeAttr":$workspace, "RuleAttr":$rule);
  let assemblyFormat = [{
    `<` $kind ` ` `[` $layouts `]` `flops` $flops `workspace` $workspace `rule` $rule `>`
  }];
}

def Tide_RuleAttr : AttrDef<Tide_Dialect, "Rule"> {
  let mnemonic = "rule";
  let summary = "All that the passes know of a call's meaning";
  let description = [{
    Tiling, running backward early, adding in place and pricing all read this one description. No
    pass reads a callee's name. A call without a rule is of the kind `other`, and has no parts.

    ```
    #tide.rule<product factors [<parallel [0, -1, 0]>, <reduced [1, 0, -1]>] linear [[0], [1]] adding "aten::addmm">
    ```

    | Part | Meaning |
    |---|---|
    | The kind | `product`, `convolution`, `attention` or `other`. It picks the rate of the call's `flops`. |
    | `with` | Any of `backward`, `tf32`, and the attention kernels `flash`, `efficient` and `cudnn`, in quotes and joined by bars. A `backward` call starts with the gradient of its forward's result. |
    | `factors` | The ways in which it may run in pieces. |
    | `linear` | Groups of operands. Scaling all of one group scales the results alike. |
    | `dense` | The operands that the callee cannot take with gaps. A loop copies a tile of one if the whole operand is dense and the tile is not. |
    | `adding` | An operator that takes a sum ahead of the same arguments, and adds the result to it. Its `workspace` is on top of the call's own. |
    | `window` | The geometry of a convolution. |
    | `indexed` | The places at which it reads or adds. |
    | `groups` | How a product divides its rows among a stack of matrices. |
    | `forms` | Other layouts or types that the callee takes. |
  }];
  let parameters = (ins
    EnumParameter<Tide_CallKind>:$kind,
    DefaultValuedParameter<"CallTraits", "CallTraits::None">:$traits,
    OptionalArrayRefParameter<"FactorAttr">:$factors,
    OptionalArrayRefParameter<"::mlir::DenseI32ArrayAttr">:$linear,
    OptionalParameter<"::mlir::DenseI32ArrayAttr">:$dense,
    OptionalParameter<"::mlir::StringAttr">:$adding,
    OptionalParameter<"SizeAttr">:$addingWorkspace,
    OptionalParameter<"WindowAttr">:$window,
    OptionalParameter<"IndexedAttr">:$indexed,
    OptionalParameter<"GroupsAttr">:$groups,
    OptionalArrayRefParameter<"FormAttr">:$forms);
  let builders = [
    AttrBuilder<(ins "CallKind":$kind, CArg<"CallTraits", "CallTraits::None">:$traits,
                     CArg<"::llvm::ArrayRef<FactorAttr>", "{}">:$factors,
                     CArg<"::llvm::ArrayRef<::mlir::DenseI32ArrayAttr>", "{}">:$linear,
                     CArg<"::mlir::DenseI32ArrayAttr", "{}">:$dense,
                     CArg<"::mlir::StringAttr", "{}">:$adding), [{
      return $_get($_ctxt, kind, traits, factors, linear, dense, adding, SizeAttr(), WindowAttr(),
                   IndexedAttr(), GroupsAttr(), ::llvm::ArrayRef<FormAttr>());
    }]>
  ];
  let assemblyFormat = [{
    `<` $kind (`with` $traits^)? (`factors` ` ` `[` $factors^ `]`)? (`linear` ` ` `[` $linear^ `]`)?
    (`dense` $dense^)? (`adding` $adding^)? (`workspace` $addingWorkspace^)?
    (`window` $window^)? (`indexed` $indexed^)? (`groups` $groups^)?
    (`forms` ` ` `[` $forms^ `]`)? `>`
  }];
  let extraClassDeclaration = [{
    bool has(CallTraits trait) const { return bitEnumContainsAll(getTraits(), trait); }
    /// Whether it is a matrix product that can add to a sum.
    bool addsProducts() const { return getKind() == CallKind::Product && getAdding(); }
    /// Null if it has none of that kind.
    FormAttr findForm(FormKind kind) const;
    /// For a call of other sizes, which keeps `factors` and loses the parts that hold sizes.
    RuleAttr resize(::llvm::ArrayRef<FactorAttr> factors) const;
    /// Without all that refers to operands or to other operators.
    RuleAttr onlyForPricing() const;
    RuleAttr withGroups(GroupsAttr groups) const;
    /// Whether its stack of matrices lies on the host.
    bool isRemote() const { return getGroups() && getGroups().getIsRemote(); }
  }];
}

def Tide_LayoutArrayAttr : TypedArrayAttrBase<Tide_LayoutAttr, "a layout for each result">;

class Tide_HandleType<string name, string keyword> : TypeDef<Tide_Dialect, name> {
  let mnemonic = keyword;
}

def Tide_BufferType : Tide_HandleType<"Buffer", "buffer"> {
  let summary = "Memory that holds one tensor at a time";
}

def Tide_SegmentType : Tide_HandleType<"Segment", "segment"> {
  let summary = "One allocation of the arena";
}

def Tide_ComputeOpInterface : OpInterface<"ComputeOpInterface"> {
  let cppNamespace = "::lowtide::tide";
  let description = "An op that runs at one step of a plan and fills a new storage for each result.";
  let methods = [
    InterfaceMethod<"The tensors that it reads.", "::mlir::OperandRange", "getInputs">,
    InterfaceMethod<"A buffer for each result, or none yet.", "::mlir::OperandRange", "getBuffers">,
    InterfaceMethod<"The same, to change.", "::mlir::MutableOperandRange", "getBuffersMutable">,
    InterfaceMethod<"A layout for each result.", "::mlir::ArrayAttr", "getLayouts">,
    InterfaceMethod<"Whether running it again gives the same results and does nothing else.",
                    "bool", "isRepeatable">,
    InterfaceMethod<"Whether it allocates its results itself.", "bool", "allocatesResults">,
    InterfaceMethod<"The bytes that it holds only while it runs.", "::lowtide::Size", "getScratch">
  ];
}

#endif // LOWTIDE_DIALECT_TIDEBASE_TD
