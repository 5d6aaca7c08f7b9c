//===- Tensors.cpp - Between a frame's memory and PyTorch's tensors -------===//

#include "Tensors.h"

#include <ATen/core/grad_mode.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/CPUAllocator.h>

using namespace lowtide;
using namespace lowtide::runtime;

at::ScalarType runtime::parseScalarType(std::string_view name) {
  static constexpr std::pair<std::string_view, at::ScalarType> kTypes[] = {
      {"f32", at::kFloat},
      {"bf16", at::kBFloat16},
      {"f16", at::kHalf},
      {"i64", at::kLong},
      {"i1", at::kBool},
      {"f64", at::kDouble},
      {"i32", at::kInt},
      {"i16", at::kShort},
      {"i8", at::kChar},
      {"ui8", at::kByte},
      {"ui16", at::kUInt16},
      {"ui32", at::kUInt32},
      {"ui64", at::kUInt64},
      {"complex<f32>", at::kComplexFloat},
      {"complex<f64>", at::kComplexDouble},
      {"f8E4M3FN", at::kFloat8_e4m3fn},
      {"f8E5M2", at::kFloat8_e5m2}};
  for (auto [spelling, type] : kTypes)
    if (spelling == name)
      return type;
  throw Error("PyTorch has no element type " + std::string(name));
}

Memory runtime::hold(at::Tensor tensor) {
  auto *data = static_cast<char *>(tensor.data_ptr());
  return {std::make_shared<at::Tensor>(std::move(tensor)), data};
}

const at::Tensor &runtime::getOwner(const Memory &memory) {
  return *static_cast<const at::Tensor *>(memory.owner.get());
}

static at::DimVector evaluate(const std::vector<Size> &sizes, const Binding &binding) {
  at::DimVector values;
  for (const Size &size : sizes)
    values.push_back(binding(size));
  return values;
}

at::Tensor runtime::allocateLike(const Tensor &expected, const Binding &binding,
                                 at::Device device) {
  return at::empty_strided(evaluate(expected.sizes, binding), evaluate(expected.strides, binding),
                           at::dtype(parseScalarType(expected.type)).device(device));
}

bool runtime::hasShape(const at::Tensor &given, const Tensor &expected, const Binding &binding) {
  return given.sizes() == at::IntArrayRef(evaluate(expected.sizes, binding)) &&
         given.scalar_type() == parseScalarType(expected.type);
}

at::Tensor runtime::conform(at::Tensor given, const Tensor &expected, const Binding &binding,
                            std::string_view what, int64_t alignment) {
  at::DimVector sizes = evaluate(expected.sizes, binding),
                strides = evaluate(expected.strides, binding);
  if (!hasShape(given, expected, binding))
    throw Error(c10::str(what, " is ", given.scalar_type(), given.sizes(), ", but was traced as ",
                         parseScalarType(expected.type), at::IntArrayRef(sizes)));
  if (given.layout() != at::kStrided)
    given = given.to_dense();
  bool fits = !given.is_neg() && !given.is_conj() && !given._is_zerotensor() &&
              reinterpret_cast<intptr_t>(given.const_data_ptr()) % alignment == 0;
  for (int64_t dim = 0; dim < given.dim() && given.numel() > 0; ++dim)
    fits &= sizes[dim] == 1 || given.stride(dim) == strides[dim];
  if (fits)
    return given;
  at::NoGradGuard noGrad;
  at::Tensor copy = allocateLike(expected, binding, given.device()), distinct = copy;
  for (int64_t dim = 0; dim < given.dim(); ++dim) {
    if (strides[dim] == 0 && sizes[dim] > 1) {
      distinct = distinct.narrow(dim, 0, 1);
      given = given.narrow(dim, 0, 1);
    }
  }
  distinct.copy_(given);
  return copy;
}

uint32_t runtime::getBlockOf(const Program &program, uint32_t tensor) {
  return program.buffers[program.tensors[tensor].buffer].block;
}

static at::Tensor wrap(c10::Storage storage, caffe2::TypeMeta type, at::IntArrayRef sizes,
                       at::IntArrayRef strides, int64_t offset) {
  c10::DispatchKeySet keys(c10::computeDispatchKey(std::nullopt, at::kStrided, storage.device()));
  auto result = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, type);
  result.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return result;
}

/// Tensor `index` over `storage`, in which its buffer starts at byte `start`.
static at::Tensor makeTensor(Frame &frame, uint32_t index, c10::Storage storage, int64_t start) {
  const Tensor &tensor = frame.getProgram().tensors[index];
  const Binding &binding = frame.getBinding();
  caffe2::TypeMeta type = c10::scalarTypeToTypeMeta(parseScalarType(tensor.type));
  if (type.itemsize() != tensor.elementBytes || start % tensor.elementBytes != 0)
    throw Error("a tensor of the program is misaligned for its type");
  return wrap(std::move(storage), type, evaluate(tensor.sizes, binding),
              evaluate(tensor.strides, binding),
              start / tensor.elementBytes + binding(tensor.offset));
}

at::Tensor runtime::share(Frame &frame, uint32_t index) {
  const char *address = frame.getAddress(frame.getProgram().tensors[index].buffer);
  const c10::Storage &storage =
      getOwner(frame.getBlock(getBlockOf(frame.getProgram(), index))).storage();
  return makeTensor(frame, index, storage,
                    address ? address - static_cast<const char *>(storage.data()) : 0);
}

static void endLoan(void *context) { delete static_cast<Memory *>(context); }

static c10::Storage lendStorage(Frame &frame, uint32_t buffer) {
  char *address = frame.getAddress(buffer);
  const Memory &memory = frame.getBlock(frame.getProgram().buffers[buffer].block);
  c10::DataPtr data(address, new Memory(memory), endLoan, getOwner(memory).device());
  return {c10::Storage::use_byte_size_t(),
          static_cast<size_t>(frame.getBinding().bufferBytes[buffer]), std::move(data)};
}

at::Tensor runtime::lend(Frame &frame, uint32_t index) {
  const Program &program = frame.getProgram();
  if (program.blocks[getBlockOf(program, index)].kind == Block::Kind::Input)
    return share(frame, index);
  return makeTensor(frame, index, lendStorage(frame, program.tensors[index].buffer), 0);
}

at::Tensor runtime::lendBytes(Frame &frame, uint32_t buffer) {
  return wrapBytes(lendStorage(frame, buffer));
}

size_t runtime::countUsers(const c10::Storage &storage) {
  // After `untyped_storage()`, a Python object holds the storage for good, reachable or not.
  return storage.use_count() - storage.unsafeGetStorageImpl()->pyobj_slot()->has_unique_reference();
}

at::Tensor runtime::claim(at::Tensor tensor) {
  // A tensor that has passed through Python has references that say nothing of
  // who can reach it, so only its storage is counted.
  at::Tensor fresh = wrap(tensor.storage(), tensor.dtype(), tensor.sizes(), tensor.strides(),
                          tensor.storage_offset());
  tensor.reset();
  const c10::Storage &storage = fresh.storage();
  bool isShared = countUsers(storage) > 1 || storage.data_ptr().get_deleter() == endLoan;
  return isShared ? fresh.clone() : fresh;
}

at::Tensor runtime::withoutRepeats(at::Tensor tensor) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim)
    if (tensor.stride(dim) == 0 && tensor.size(dim) > 1)
      tensor = tensor.narrow(dim, 0, 1);
  return tensor;
}

at::Tensor runtime::allocateBytes(int64_t bytes, at::Device device) {
  // CUDA's allocator takes the thread's current device and CUDA stream.
  c10::Allocator *allocator = device.is_cuda() ? at::detail::getCUDAHooks().getCUDADeviceAllocator()
                                               : c10::GetCPUAllocator();
  return wrapBytes(
      c10::Storage(c10::Storage::use_byte_size_t(), bytes, allocator, /*resizable=*/true));
}

at::Tensor runtime::wrapBytes(c10::Storage storage) {
  auto bytes = static_cast<int64_t>(storage.nbytes());
  return wrap(std::move(storage), caffe2::TypeMeta::Make<uint8_t>(), bytes, 1, 0);
}
