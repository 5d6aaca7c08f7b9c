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
    only backward uses it.
  }];
  let parameters = (ins "::mlir::StringAttr":$callee, "SizeAttr":$flops, "SizeAttr":$workspace,
                        "bool":$rounds);
  let assemblyFormat = "`<` struct(params) `>`";
}

def Tide_LayoutArrayAttr : TypedArrayAttrBase<Tide_LayoutAttr, "a layout for each result">;

let cppNamespace = "::lowtide::tide" in {
  def Tide_Effect : I32EnumAttr<"Effect", "what a call does besides computing its results", [
    I32EnumAttrCase<"Pure", 0, "pure">,
    I32EnumAttrCase<"Opaque", 1, "opaque">,
    I32EnumAttrCase<"Random", 2, "random">,
    I32EnumAttrCase<"Ordered", 3, "ordered">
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
