//===- lowtide-emulate.cpp - Compile NVVM modules for the emulator --------===//
//
// `lowtide-emulate A.ll B.ll` writes A.ll.o and B.ll.o. Each input is a module
// as it would go to the NVPTX back end. Its intrinsics become calls of the
// emulator, and so does a check ahead of every access to memory.
//
//===----------------------------------------------------------------------===//

#include "Kernel.h"

#include "llvm/Analysis/ValueTracking.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/IR/Module.h"
#include "llvm/IRReader/IRReader.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Support/SourceMgr.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"
#include "llvm/TargetParser/Host.h"

using namespace llvm;
using lowtide::emulator::Access;
using lowtide::emulator::Space;

namespace {

class Binder {
public:
  Binder(Module &module, Function &kernel)
      : module(module), kernel(kernel), b(module.getContext()) {
    for (GlobalVariable &global : module.globals())
      if (global.getAddressSpace() == static_cast<unsigned>(Space::Shared))
        shared.push_back(&global);
  }

  void run(int number) {
    for (Instruction &instruction : make_early_inc_range(instructions(kernel))) {
      b.SetInsertPoint(&instruction);
      if (auto *load = dyn_cast<LoadInst>(&instruction))
        check(load->getPointerOperand(), load->getType(), load->getAlign(), Access::Read);
      else if (auto *store = dyn_cast<StoreInst>(&instruction))
        check(store->getPointerOperand(), getLoadStoreType(store), store->getAlign(),
              Access::Write);
      else if (auto *atomic = dyn_cast<AtomicRMWInst>(&instruction))
        check(atomic->getPointerOperand(), atomic->getType(), atomic->getAlign(), Access::Atomic);
      else if (auto *call = dyn_cast<CallInst>(&instruction))
        bind(call);
    }
    describe(number);
  }

private:
  /// Passes the parameter or the shared array that the address comes from, if that is plain.
  void check(Value *address, Type *type, Align alignment, Access access) {
    const Value *base = getUnderlyingObject(address, /*MaxLookup=*/0);
    int64_t origin = -1;
    if (const auto *argument = dyn_cast<Argument>(base))
      origin = argument->getArgNo();
    else if (is_contained(shared, base))
      origin = find(shared, base) - shared.begin();
    SmallVector<Value *> arguments = {b.CreatePtrToInt(address, b.getInt64Ty())};
    for (uint64_t number :
         {module.getDataLayout().getTypeStoreSize(type).getFixedValue(), alignment.value(),
          uint64_t{address->getType()->getPointerAddressSpace()}, static_cast<uint64_t>(access),
          static_cast<uint64_t>(origin)})
      arguments.push_back(b.getInt64(number));
    auto *signature =
        FunctionType::get(b.getVoidTy(), SmallVector<Type *>(6, b.getInt64Ty()), false);
    b.CreateCall(module.getOrInsertFunction("emulateAccess", signature), arguments);
  }

  /// `llvm.nvvm.a.b`, or the instruction `a.b` in assembly, becomes `emulate.a.b`.
  void bind(CallInst *call) {
    StringRef name = call->getCalledOperand()->getName();
    if (const auto *assembly = dyn_cast<InlineAsm>(call->getCalledOperand()))
      name = assembly->getAsmString().split(' ').first;
    else if (!name.consume_front("llvm.nvvm."))
      return;
    synchronizes |= name.starts_with("bar") || name.starts_with("shfl");
    call->replaceAllUsesWith(
        b.CreateCall(module.getOrInsertFunction(("emulate." + name).str(), call->getFunctionType()),
                     SmallVector<Value *>(call->args())));
    call->eraseFromParent();
  }

  Function *addEntry() {
    auto *entry = Function::Create(FunctionType::get(b.getVoidTy(), {b.getPtrTy()}, false),
                                   Function::InternalLinkage, "entry", module);
    b.SetInsertPoint(BasicBlock::Create(module.getContext(), "", entry));
    SmallVector<Value *> arguments;
    for (Argument &formal : kernel.args()) {
      Value *slot = b.CreateConstGEP1_32(b.getPtrTy(), entry->getArg(0), formal.getArgNo());
      arguments.push_back(b.CreateLoad(formal.getType(), b.CreateLoad(b.getPtrTy(), slot)));
    }
    b.CreateCall(&kernel, arguments);
    b.CreateRetVoid();
    return entry;
  }

  void describe(int number) {
    uint64_t maxThreads = 0;
    kernel.getFnAttribute("nvvm.maxntid").getValueAsString().consumeInteger(10, maxThreads);
    kernel.setCallingConv(CallingConv::C);
    kernel.setLinkage(Function::InternalLinkage);
    auto define = [&](ArrayRef<Constant *> fields, auto linkage, const Twine &name) {
      Constant *value = ConstantStruct::getAnon(module.getContext(), fields);
      return new GlobalVariable(module, value->getType(), true, linkage, value, name);
    };
    SmallVector<Constant *> arrays;
    for (GlobalVariable *array : shared) {
      array->setAlignment(Align(256));
      arrays.append(
          {array, b.getInt64(module.getDataLayout().getTypeAllocSize(array->getValueType()))});
    }
    define({addEntry(), b.getInt64(kernel.arg_size()), b.getInt64(maxThreads),
            b.getInt64(synchronizes ? 1 : 0), b.getInt64(shared.size()),
            define(arrays, Function::InternalLinkage, "shared")},
           Function::ExternalLinkage, "kernel" + Twine(number));
  }

  Module &module;
  Function &kernel;
  IRBuilder<> b;
  SmallVector<GlobalVariable *> shared;
  bool synchronizes = false;
};

bool compile(const std::string &path, int number, TargetMachine &machine) {
  LLVMContext context;
  SMDiagnostic problem;
  std::unique_ptr<Module> module = parseIRFile(path, problem, context);
  if (!module) {
    problem.print("lowtide-emulate", errs());
    return false;
  }
  auto defined = make_filter_range(*module, [](Function &f) { return !f.isDeclaration(); });
  if (!hasSingleElement(defined) || defined.begin()->getCallingConv() != CallingConv::PTX_Kernel) {
    errs() << path << " must define one kernel and nothing else\n";
    return false;
  }
  Binder(*module, *defined.begin()).run(number);
  module->setTargetTriple(machine.getTargetTriple());
  module->setDataLayout(machine.createDataLayout());
  std::error_code error;
  raw_fd_ostream object(path + ".o", error);
  legacy::PassManager passes;
  if (error || machine.addPassesToEmitFile(passes, object, nullptr, CodeGenFileType::ObjectFile))
    return false;
  passes.run(*module);
  return true;
}

} // namespace

int main(int argc, char **argv) {
  InitializeNativeTarget();
  InitializeNativeTargetAsmPrinter();
  Triple triple(sys::getProcessTriple());
  std::string error;
  TargetOptions options;
  options.AllowFPOpFusion = FPOpFusion::Strict;
  std::unique_ptr<TargetMachine> machine(
      TargetRegistry::lookupTarget(triple, error)
          ->createTargetMachine(triple, "", "", options, Reloc::PIC_, {}, CodeGenOptLevel::None));
  for (int index = 1; index < argc; ++index)
    if (!compile(argv[index], index - 1, *machine))
      return 1;
  return 0;
}
