// What an op uses to run kernels. It marks tensors as read or written and names kernels; the
// launch finds addresses, stages what has none, splits the work and orders it with torch.
#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/FunctionRef.h>

#include <any>
#include <mutex>
#include <span>

#include "runtime/footprint.h"
#include "runtime/view.h"
#include "shaders/common/interface.h"
#include "vulkan/arithmetic.h"
#include "vulkan/device/device_info.h"
#include "vulkan/settings.h"

namespace gpuops::vulkan {
struct Span;
class Textures;
}  // namespace gpuops::vulkan

namespace gpuops::runtime {

class Context;
class Graph;
class Link;
struct Scope;

using shaders::common::Address;
using shaders::common::Rows;
using vulkan::DeviceInfo;
using vulkan::tuned;

struct Strided {
  Address address;
  c10::DimVector strides;  // in elements
};

enum class Order : uint8_t {
  AfterEarlier,
  Independent,  // touches nothing that the dispatch before it writes, nor writes what that reads
};

// On the `vulkan` device, an op may run beside the ones before it if none of them writes what
// another touches. It must then mark all its memory truthfully, or `declare` it.
enum class Overlap : uint8_t { Never, WhenDisjoint };

struct ChunkRule {
  int64_t multiple = 1;                 // chunks start at multiples of this
  int64_t max_rows = int64_t{1} << 24;  // keeps the kernel's indices within 32 bits
  double flops = 0;  // of all the rows, where arithmetic and not traffic takes the time
};

template <class Kernel>
Kernel with_traits(Kernel kernel, const DeviceInfo& device) {
  kernel.TRUSTED_ROUNDING = device.features.native_half;
  kernel.FLUSHES_HALVES = !device.features.half_denormals;
  kernel.COSTLY_PRECISE = device.tuning.costly_precise;
  return kernel;
}

class Launch {
 public:
  // Raises any fault that an earlier kernel recorded, except on the `vulkan` device.
  explicit Launch(c10::Device device, Overlap overlap = Overlap::Never);
  ~Launch();
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;

  const DeviceInfo& device() const;

  // An address holds until the end of the enclosing chunk, or else of the launch.
  Address dense(const View& view);
  Strided strided(const View& view);
  Rows rows(const View& view, Chunk chunk);
  // The view's own memory or nothing, for kernels that touch a small part of a large tensor.
  std::optional<Strided> in_place(const View& view);
  // Whether every part of the view is bound where it lies, so that a kernel sees what an earlier
  // one wrote.
  bool is_addressable(const View& view);
  Address scratch(int64_t bytes);
  Address scratch(int64_t bytes, uint32_t fill_word);
  // A copy on the device, for parameters that do not fit the push constants.
  Address constants(std::span<const std::byte> bytes);
  template <class Parameters>
  Address constants(const Parameters& parameters) {
    return constants(std::span<const std::byte>(std::as_bytes(std::span(&parameters, 1))));
  }

  // For the kernels that use textures. The launch must not be one that may overlap others.
  void bind(std::shared_ptr<const vulkan::Textures> textures) { textures_ = std::move(textures); }

  // See Faults::use.
  Address fault_slot(const char* message);

  // For memory that a kernel reaches by an address that the launch did not give.
  void declare(Address address, int64_t extent, bool written, int64_t traffic);

  // How many of `count` things, which together take `flops`, one submission may hold.
  int64_t step_for(int64_t count, double flops, int64_t multiple);
  // Covers `rows` rows with chunks, each small enough to stage, to import and to finish before a
  // watchdog fires. `views` are what the body binds chunk by chunk. The body may call it again.
  void for_chunks(int64_t rows, c10::ArrayRef<View> views, c10::function_ref<void(Chunk)> body,
                  ChunkRule rule = {});
  // The same over the tokens of `tokens`, [sequence, token, ...], a box of them at a time.
  void for_token_boxes(
      const View& tokens, c10::ArrayRef<View> views,
      c10::function_ref<void(const View& box, int64_t sequence, int64_t token)> body,
      ChunkRule rule);

  // Tells a graph what the next dispatch computes. See ops/meanings.h.
  template <class Meaning>
  void describe(const Meaning& meaning) {
    if (graph_ != nullptr) meaning_ = meaning;
  }
  // And which of the launch's memory it uses, by an address in each piece. A graph then orders it
  // as if it were an op of its own.
  template <class Meaning>
  void describe(const Meaning& meaning, const Addresses& reads, const Addresses& writes) {
    describe(meaning);
    if (graph_ != nullptr) own_footprint_ = footprint_.narrowed(reads, writes);
  }

  // From now on, the launch's kernels do not run. The queue is only told to expect them.
  void rehearse() { rehearses_ = true; }

  template <class Parameters, class Constants>
  void dispatch(vulkan::Kernel<Parameters, Constants> kernel,
                const std::type_identity_t<Parameters>& parameters, int64_t groups,
                Order order = Order::AfterEarlier) {
    static_assert(sizeof(Parameters) <= 128, "Vulkan guarantees 128 bytes of push constants");
    kernel = with_traits(kernel, device());
    if (graph_ != nullptr && !meaning_.has_value())
      meaning_ = vulkan::Call<Parameters, Constants>{kernel, parameters, groups};
    int seed_at = -1;
    // A graph gives these two new values at each replay.
    if constexpr (requires { parameters.seed; }) {
      static_assert(offsetof(Parameters, offset) == offsetof(Parameters, seed) + 8);
      seed_at = offsetof(Parameters, seed);
    }
    record(kernel.specialization(), std::as_bytes(std::span(&parameters, 1)), groups, order,
           seed_at);
  }

  // Copies between two bound tensors of the given sizes.
  void copy(const Strided& to, const Strided& from, c10::IntArrayRef sizes, int64_t item_size);

  // On return the results are complete (CPU) or ordered on the current stream (CUDA and `vulkan`).
  void finish();
  // The cost of reaching the device at all, for benchmarks.
  void submit_nothing();

 private:
  struct Scopes;

  bool is_streamed() const;
  Scope& scope();
  vulkan::Span hold_scratch(int64_t bytes);
  std::optional<Address> locate(const View& view);
  std::optional<Address> locate_if_cheap(const View& view);
  Address pack(const Boxes& boxes);
  Address repack_on_device(const Boxes& boxes);
  double submissions_for(double flops);
  double load_of(c10::ArrayRef<View> views);
  void record(const vulkan::Specialization& kernel, std::span<const std::byte> push, int64_t groups,
              Order order, int seed_at);
  void submit();

  Context& context_;
  std::unique_lock<std::recursive_mutex> lock_;
  Link& link_;
  Graph* graph_;  // takes the commands instead of the queue, during a capture
  std::unique_ptr<Scopes> scopes_;
  std::shared_ptr<const vulkan::Textures> textures_;
  Footprint footprint_;
  std::any meaning_;
  std::optional<Footprint> own_footprint_;
  bool was_narrowed_ = false;  // the last dispatch
  int64_t pending_traffic_ = 0;
  double pending_load_ = 0;  // the share of one submission's budget that is already recorded
  bool recorded_ = false;
  bool rehearses_ = false;
  bool writes_outside_graph_ = false;
  bool must_wait_ = false;  // the next dispatch, whatever its order
  bool finished_ = false;
};

// Records a fault for a later call to raise, as a kernel would.
void defer_fault(c10::Device device, const char* message, int64_t index, int64_t limit);

}  // namespace gpuops::runtime
