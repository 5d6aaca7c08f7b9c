//===- Tensors.h - Between a frame's memory and PyTorch's tensors ---------===//

#ifndef LOWTIDE_RUNTIME_TORCH_TENSORS_H
#define LOWTIDE_RUNTIME_TORCH_TENSORS_H

#include "lowtide/Runtime/Executor.h"

#include <ATen/core/Tensor.h>

namespace lowtide::runtime {

/// The scalar type that MLIR spells `name`. Throws `Error` if there is none.
at::ScalarType parseScalarType(std::string_view name);

/// A block that starts at `tensor`'s first element and keeps it alive.
Memory hold(at::Tensor tensor);
const at::Tensor &getOwner(const Memory &memory);

/// Returns `tensor` on a storage that nothing else refers to. That is its own
/// if the caller gives up the last reference, and otherwise a copy.
at::Tensor claim(at::Tensor tensor);

/// A view with one element along each dimension that `tensor` only repeats.
at::Tensor withoutRepeats(at::Tensor tensor);

/// Uninitialized bytes from PyTorch's allocator, unseen by any dispatch mode.
at::Tensor allocateBytes(int64_t bytes, at::Device device);

/// All of `storage`, as bytes.
at::Tensor wrapBytes(c10::Storage storage);

bool hasShape(const at::Tensor &given, const Tensor &expected, const Binding &binding);

/// Returns `given` if it lies in memory as `expected` says, from a multiple of
/// `alignment`, or else a copy that does. Throws `Error`, naming `what`, if the
/// sizes or the type differ.
at::Tensor conform(at::Tensor given, const Tensor &expected, const Binding &binding,
                   std::string_view what, int64_t alignment = 1);

/// An uninitialized tensor with the layout `expected`.
at::Tensor allocateLike(const Tensor &expected, const Binding &binding, at::Device device);

/// Tensor `index` of the program, on the storage of its block, for the caller
/// to keep. Autograd does not see it as a view.
at::Tensor share(Frame &frame, uint32_t index);

/// The same for a library call, on a storage that is exactly its buffer. Some
/// operators address or copy the whole storage, and must find it as it was traced.
at::Tensor lend(Frame &frame, uint32_t index);
/// All of a buffer on the device, as bytes.
at::Tensor lendBytes(Frame &frame, uint32_t buffer);

uint32_t getBlockOf(const Program &program, uint32_t tensor);

/// The references to `storage` through which someone can still reach it.
size_t countUsers(const c10::Storage &storage);

} // namespace lowtide::runtime

#endif // LOWTIDE_RUNTIME_TORCH_TENSORS_H
