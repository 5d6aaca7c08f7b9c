//===- TideOps.cpp - The ops of the tide dialect --------------------------===//

#include "Layers.h"
#include "Upgrade.h"
#include "Verifiers.h"
#include "lowtide/Dialect/Outcome.h"
#include "lowtide/Dialect/Tide.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/TypeSwitch.h"

#include <cstring>

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

static InFlightDiagnostic describeVersion(InFlightDiagnostic diagnostic, int64_t version) {
  return std::move(diagnostic) << "has format version " << version
                               << ", and this release reads up to version " << kGraphVersion;
}

// The version is checked before the body is parsed, since a later format may
// hold ops whose errors would hide the cause.
ParseResult GraphOp::parse(OpAsmParser &parser, OperationState &state) {
  int64_t version = 0;
  if (parser.parseKeyword("version"))
    return failure();
  SMLoc loc = parser.getCurrentLocation();
  if (parser.parseInteger(version))
    return failure();
  if (version < 1 || version > kGraphVersion)
    return describeVersion(parser.emitError(loc), version);
  Properties &properties = state.getOrAddProperties<Properties>();
  properties.version = parser.getBuilder().getI32IntegerAttr(kGraphVersion);
  if (succeeded(parser.parseOptionalKeyword("bounds")) &&
      parser.parseCustomAttributeWithFallback(properties.bounds))
    return failure();
  loc = parser.getCurrentLocation();
  auto complain = [&] { return parser.emitError(loc) << "'" << getOperationName() << "' op "; };
  Region &body = *state.addRegion();
  if (parser.parseOptionalAttrDictWithKeyword(state.attributes) ||
      failed(verifyInherentAttrs(state.name, state.attributes, complain)) ||
      parser.parseRegion(body))
    return failure();
  if (body.empty())
    body.emplaceBlock();
  if (failed(unrollLayers(body.front())))
    return failure();
  return version == 1 ? upgradeFromVersion1(body.front()) : success();
}

void GraphOp::print(OpAsmPrinter &printer) {
  printer << " version " << getVersion();
  if (!getBounds().empty()) {
    printer << " bounds ";
    printer.printStrippedAttrOrType(getBoundsAttr());
  }
  SmallVector<StringRef> elided = {"version", "bounds"};
  if (getDevice() == "host")
    elided.push_back("device");
  if (getProductBounds().empty())
    elided.push_back("product_bounds");
  if (getLibraryBytes() == 0)
    elided.push_back("library_bytes");
  printer.printOptionalAttrDictWithKeyword((*this)->getAttrs(), elided);
  printer << ' ';
  printer.printRegion(getRegion());
}

/// Whether `text` starts with the results of an op, as in `%a, %b:2 =`. Like
/// MLIR's lexer, it relies on a closing null.
static bool startsWithResults(const char *text) {
  for (; *text != '\0'; ++text) {
    if (text[0] == '/' && text[1] == '/')
      text += std::strcspn(text, "\r\n") - 1;
    else if (!llvm::isAlnum(*text) && !llvm::isSpace(*text) && !std::strchr("%,:._$-", *text))
      break;
    // A type follows the colon after operands, and a count follows that after a result.
    if (*text == ':' && !llvm::isDigit(text[1 + std::strspn(text + 1, " \t\r\n")]))
      break;
  }
  return *text == '=';
}

// With no outputs, the next token may be a value all the same: a result of the next op.
static ParseResult parseOutputs(OpAsmParser &parser,
                                SmallVectorImpl<OpAsmParser::UnresolvedOperand> &outputs,
                                SmallVectorImpl<Type> &types) {
  if (startsWithResults(parser.getCurrentLocation().getPointer()))
    return success();
  return failure(parser.parseOperandList(outputs) ||
                 (!outputs.empty() && parser.parseColonTypeList(types)));
}

static void printOutputs(OpAsmPrinter &printer, Operation *, OperandRange outputs,
                         TypeRange types) {
  if (!outputs.empty())
    printer << ' ' << outputs << " : " << types;
}

#define GET_OP_CLASSES
#include "lowtide/Dialect/TideOps.cpp.inc"

LogicalResult GraphOp::verify() {
  if (getVersion() != kGraphVersion)
    return describeVersion(emitOpError(), getVersion());
  for (auto [symbol, bound] : llvm::enumerate(getBounds()))
    if (bound < 1 || bound > kMaxSize)
      return withOutcome(emitOpError("gives s"),
                         {bound < 1 ? Outcome::Kind::Invalid : Outcome::Kind::Limit})
             << symbol << " the bound " << bound << ", which is out of range";
  ArrayRef<Attribute> products;
  if (ArrayAttr listed = getProductsAttr())
    products = listed.getValue();
  if (products.size() != getProductBounds().size())
    return emitOpError("needs one entry in product_bounds for each of its products");
  for (auto [attribute, most] : llvm::zip_equal(products, getProductBounds())) {
    const Size &product = cast<SizeAttr>(attribute).getValue();
    const std::vector<Size::Term> &terms = product.getTerms();
    if (terms.size() != 1 || terms[0].coefficient != 1 || product.getConstant() != 0 ||
        product.getNumSymbols() > getBounds().size())
      return emitOpError("bounds ") << product.str() << ", which is no product of its symbols";
    if (most < 1 || most > kMaxSize)
      return emitOpError("gives ")
             << product.str() << " the bound " << most << ", which is out of range";
  }
  return success();
}

std::vector<ProductBound> GraphOp::listProductBounds() {
  std::vector<ProductBound> all;
  if (ArrayAttr products = getProductsAttr())
    for (auto [product, most] : llvm::zip_equal(products.getValue(), getProductBounds()))
      all.push_back({cast<SizeAttr>(product).getValue().getTerms().front().symbols, most});
  return all;
}

double GraphOp::getSkew(const Size &amount, const Size &units) {
  auto getSlack = [&](const Size &size) {
    return static_cast<double>(std::max<int64_t>(size.upperBound(getBounds()), 1)) /
           static_cast<double>(std::max<int64_t>(bound(size), 1));
  };
  return getProductsAttr() ? std::max(getSlack(amount) / getSlack(units), 1.0) : 1;
}

EndForwardOp GraphOp::getEndForward() { return *getOps<EndForwardOp>().begin(); }

LogicalResult tide::verifyArgument(CallOp call, Attribute argument) {
  if (auto list = dyn_cast<ArrayAttr>(argument))
    return success(
        llvm::all_of(list, [&](Attribute item) { return succeeded(verifyArgument(call, item)); }));
  if (auto operand = dyn_cast<OperandAttr>(argument)) {
    if (operand.getIndex() >= call.getInputs().size())
      return call.emitOpError("has no operand ") << operand.getIndex();
    return success();
  }
  if (auto integer = dyn_cast<IntegerAttr>(argument))
    if (integer.getType().isSignlessInteger(64) || integer.getType().isSignlessInteger(1))
      return success();
  if (isa<UnitAttr, FloatAttr, StringAttr, SizeAttr>(argument))
    return success();
  return call.emitOpError("cannot pass the argument ") << argument;
}

LogicalResult CallOp::verify() {
  if (std::optional<ArrayRef<int32_t>> positions = getPositions()) {
    if (getOut() || positions->size() != getNumResults() ||
        llvm::any_of(*positions,
                     [](int32_t position) { return position < 0 || position > 65535; }) ||
        std::ranges::adjacent_find(*positions, std::greater_equal()) != positions->end())
      return emitOpError("needs an increasing position for each result, and no `out` overload");
  }
  return getArguments() ? verifyArgument(*this, *getArguments()) : success();
}

Value tide::getStorage(Value tensor) {
  while (auto view = tensor.getDefiningOp<ViewOp>())
    tensor = view.getSource();
  return tensor;
}

const Layout &tide::getLayout(Value tensor) {
  Operation *op = tensor.getDefiningOp();
  unsigned result = cast<OpResult>(tensor).getResultNumber();
  if (auto generic = dyn_cast<linalg::GenericOp>(op))
    return getLayout(generic.getOutputs()[result]);
  if (auto compute = dyn_cast<ComputeOpInterface>(op))
    return cast<LayoutAttr>(compute.getLayouts()[result]).getValue();
  return TypeSwitch<Operation *, LayoutAttr>(op)
      .Case<InputOp, TangentOp, ViewOp, EmptyOp, PadOp>([](auto op) { return op.getLayoutAttr(); })
      .DefaultUnreachable("the graph's verifier admits no other source of tensors")
      .getValue();
}

int64_t tide::getElementBytes(Type type) {
  if (auto complex = dyn_cast<ComplexType>(type))
    return 2 * getElementBytes(complex.getElementType());
  if (!type.isIntOrFloat())
    return 0;
  unsigned bits = type.getIntOrFloatBitWidth();
  return llvm::is_contained({1U, 8U, 16U, 32U, 64U}, bits) ? (bits + 7) / 8 : 0;
}

Size tide::getStorageBytes(Value tensor) {
  Value storage = getStorage(tensor);
  return getLayout(storage).getSpan() * getElementBytes(getElementTypeOrSelf(storage));
}

RankedTensorType tide::getTensorType(const Layout &layout, Type element) {
  SmallVector<int64_t> shape;
  for (const Size &size : layout.sizes)
    shape.push_back(size.isStatic() ? size.getConstant() : ShapedType::kDynamic);
  return RankedTensorType::get(shape, element);
}

SmallVector<Value> tide::getStoragesRead(Operation *op) {
  if (isa<ViewOp, ReleaseOp, DonateOp>(op))
    return {};
  llvm::SmallSetVector<Value, 8> storages;
  for (Value operand : op->getOperands())
    if (isa<RankedTensorType>(operand.getType()) && !operand.getDefiningOp<EmptyOp>())
      storages.insert(getStorage(operand));
  return llvm::to_vector(storages);
}

bool tide::isWritten(Value storage) {
  return llvm::any_of(storage.getUsers(), [&](Operation *user) {
    auto write = dyn_cast<WriteOp>(user);
    return write && write.getTarget() == storage;
  });
}

bool tide::isForwardOnly(Value storage) {
  auto input = storage.getDefiningOp<InputOp>();
  return input && (input.getTransient() || isWritten(storage));
}

bool tide::isOnHost(Value storage) {
  auto input = storage.getDefiningOp<InputOp>();
  auto copy = storage.getDefiningOp<CopyOp>();
  if (auto call = storage.getDefiningOp<CallOp>())
    return call.describe().isRemote() && call.getStack() == storage;
  return input ? input.getHost() : copy && copy.isToHost();
}

std::optional<Combiner> tide::matchCombiner(Operation *op) {
  if (isa_and_present<arith::AddFOp, arith::AddIOp>(op))
    return Combiner::Add;
  if (isa_and_present<arith::MaximumFOp, arith::MaxSIOp>(op))
    return Combiner::Max;
  if (isa_and_present<arith::MinimumFOp, arith::MinSIOp>(op))
    return Combiner::Min;
  return std::nullopt;
}

LogicalResult EndForwardOp::verify() {
  for (int64_t position : getKept())
    if (position < 0 || position >= getNumOperands())
      return emitOpError("keeps an output that it does not have");
  return success();
}

SmallVector<Value> EndForwardOp::getKeptStorages() {
  SetVector<Value> storages;
  for (int64_t position : getKept())
    if (Value storage = getStorage(getOutputs()[position]); !storage.getDefiningOp<InputOp>())
      storages.insert(storage);
  return storages.takeVector();
}
