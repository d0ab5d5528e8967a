// Takes the place of kernels/parity/device.h, so that the parity program runs on the stand-in.
#define WB_PARITY_DEVICE_H

#include <cstdlib>
#include <cstring>

namespace parity {

constexpr int kDevice = 227;  // see host_launch.h

inline const char* allocate(void** memory, size_t bytes) {
  return (*memory = std::malloc(bytes)) ? nullptr : "out of memory";
}

inline void release(void* memory) { std::free(memory); }

inline const char* copy(void* to, const void* from, size_t bytes) {
  std::memcpy(to, from, bytes);
  return nullptr;
}

}  // namespace parity
