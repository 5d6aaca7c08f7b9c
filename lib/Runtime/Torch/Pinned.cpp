//===- Pinned.cpp - PyTorch's tensors over a link -------------------------===//

#include "Pinned.h"
#include "Tensors.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

using namespace lowtide;
using namespace lowtide::runtime;

void *runtime::getCurrentStream(at::Device device) {
  return device.is_cuda() ? c10::impl::VirtualGuardImpl(at::kCUDA).getStream(device).native_handle()
                          : nullptr;
}

at::Tensor runtime::wrapPinned(std::shared_ptr<char> memory, int64_t bytes, at::Device device) {
  using Owner = std::shared_ptr<char>;
  char *start = memory.get();
  c10::DataPtr data(
      start, new Owner(std::move(memory)), [](void *owner) { delete static_cast<Owner *>(owner); },
      device);
  return wrapBytes({c10::Storage::use_byte_size_t(), static_cast<size_t>(bytes), std::move(data)});
}

TensorLink::TensorLink(const std::string &emulator, at::Device device) : device(device) {
  c10::DeviceGuard onDevice(device);
  link = &Link::get(emulator, std::max<int>(device.index(), 0));
}

at::Tensor TensorLink::pin(int64_t bytes) const {
  c10::DeviceGuard onDevice(device);
  return wrapPinned(link->pin(bytes), bytes, device);
}

std::shared_ptr<Link::Transfer> TensorLink::start(const at::Tensor &target,
                                                  const at::Tensor &source, bool toHost) const {
  if (target.sizes() != source.sizes() || target.strides() != source.strides() ||
      target.dtype() != source.dtype() || !target.is_non_overlapping_and_dense())
    throw Error("a copy over the link needs two dense tensors of one type and layout");
  c10::DeviceGuard onDevice(device);
  auto both =
      std::make_shared<std::pair<c10::Storage, c10::Storage>>(target.storage(), source.storage());
  return link->start(getCurrentStream(device), toHost ? Direction::ToHost : Direction::ToDevice,
                     target.data_ptr(), source.const_data_ptr(),
                     static_cast<int64_t>(target.nbytes()), std::move(both));
}

void TensorLink::wait(Link::Transfer &transfer) const {
  c10::DeviceGuard onDevice(device);
  transfer.wait(getCurrentStream(device));
}
