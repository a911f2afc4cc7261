// Dispatches the cache writes, and finishes those whose cache the kernel cannot address.
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <unordered_set>

#include "interop/resident.h"
#include "ops/checks.h"
#include "ops/kv_cache/op.h"
#include "ops/meanings.h"
#include "ops/memory/op.h"
#include "shaders/kv_cache/parameters.h"

namespace gpuops::ops::kv_cache {
namespace {

namespace shader = shaders::kv_cache;
using runtime::Layout;
using runtime::Strided;
using runtime::View;
using shader::Parameters;

constexpr const char* kBlockFault =
    "cached_attention: block_table names block {}, outside a cache of {} blocks";

// Tokens [token, token + count) of every sequence go to consecutive slots.
struct Run {
  int64_t token;
  int64_t slot;
  int64_t count;
};

// One run, or two where a ring wraps. Tokens that later ones would overwrite are left out.
c10::SmallVector<Run, 2> runs_from(const Positions& positions, int64_t tokens, int64_t capacity) {
  if (!positions.ring) return {{0, positions.start, tokens}};
  const int64_t lost = std::max<int64_t>(0, tokens - capacity);
  const int64_t slot = (wrap(positions.start, capacity) + lost) % capacity;
  const int64_t before_wrap = std::min(tokens - lost, capacity - slot);
  return {{lost, slot, before_wrap}, {lost + before_wrap, 0, tokens - lost - before_wrap}};
}

class Writer {
 public:
  Writer(runtime::Launch& launch, const Positions& positions)
      : launch_(launch), positions_(positions) {}

  void copy_runs(const View& cache, const View& value) {
    const View sequences = cache.narrow(0, 0, value.sizes[0]);
    for (const Run& run : runs_from(positions_, value.sizes[1], cache.sizes[1])) {
      copy(sequences.narrow(1, run.slot, run.count), value.narrow(1, run.token, run.count));
    }
  }

  // The two views have the same shape.
  void copy(const View& to, const View& from) {
    for_boxes(from, {to, from}, [&](const View& box, int64_t sequence, int64_t token) {
      const View target = to.narrow(0, sequence, box.sizes[0]).narrow(1, token, box.sizes[1]);
      dispatch(launch_.strided(target), box, {}, shader::IN_ORDER);
    });
  }

  void scatter(const Strided& cache, const Tensor& whole, const View& value) {
    const int64_t tokens = value.sizes[1];
    const int64_t capacity = positions_.capacity(whole);
    if (positions_.is_paged() && capacity > 0 && page_ == 0) {
      page_ = whole.size(1);
      table_ = bind_table(launch_, positions_.block_table, whole.size(0));
    }
    if (!positions_.ring || tokens <= capacity) {
      scatter_piece(cache, capacity, value, 0, tokens);
    } else if (!positions_.per_token()) {
      scatter_piece(cache, capacity, value, tokens - capacity, capacity);
    } else {
      // A lap at a time, so that the last tokens win.
      for (int64_t first = 0; first < tokens; first += capacity) {
        order_ = runtime::Order::AfterEarlier;
        scatter_piece(cache, capacity, value, first, std::min(capacity, tokens - first));
      }
    }
  }

 private:
  template <class Body>
  void for_boxes(const View& value, c10::ArrayRef<View> bound, const Body& body) {
    launch_.for_token_boxes(value, bound, body,
                            {.max_rows = kMaxDimension / (value.sizes[2] * value.sizes[3])});
  }

  void scatter_piece(const Strided& cache, int64_t capacity, const View& value, int64_t first,
                     int64_t count) {
    const Tensor& indices = positions_.tensor;
    if (indices_ == 0) indices_ = launch_.dense(runtime::read(indices));
    const int64_t stride = indices.dim() == 0 ? 0 : positions_.per_token() ? value.sizes[1] : 1;
    const View piece = value.narrow(1, first, count);
    for_boxes(piece, {piece}, [&](const View& box, int64_t sequence, int64_t token) {
      token += first;
      const int64_t index = sequence * stride + (positions_.per_token() ? token : 0);
      Parameters parameters{.positions = indices_ + index * indices.element_size(),
                            .fault = launch_.fault_slot(positions_.fault),
                            .capacity = u32(capacity),
                            .position_stride = u32(stride),
                            .tokens_before = u32(token % std::max<int64_t>(capacity, 1)),
                            .whole_length = u32(value.sizes[1])};
      Strided target = cache;
      if (page_ == 0) {
        target.address += sequence * cache.strides[0] * value.item_size;
      } else {
        shader::PagedPositions paged{parameters.positions, table_};
        paged.table.address += sequence * table_.pages * sizeof(int32_t);
        parameters.positions = launch_.constants(paged);
      }
      dispatch(target, box, parameters,
               positions_.per_token() ? shader::PER_TOKEN : shader::STARTS);
    });
  }

  // Moves the widest unit that both layouts allow, across heads too where they are adjacent.
  void dispatch(const Strided& cache, const View& box, Parameters p, uint32_t position_mode) {
    const Strided value = launch_.strided(box);
    p.cache = cache.address;
    p.value = value.address;
    uint64_t offsets = cache.address | value.address;
    int64_t run = box.item_size;
    std::array<int64_t, 4> sizes{};
    for (int d = 3; d >= 0; --d) {
      sizes.at(d) = box.sizes[d];
      if (sizes.at(d) == 1 && d != 1 && (d != 0 || page_ == 0)) continue;
      p.cache_strides[d] = cache.strides[d] * box.item_size;
      p.value_strides[d] = value.strides[d] * box.item_size;
      if (d >= 2 && (d == 3 || sizes[3] == 1) && std::cmp_equal(p.cache_strides[d], run) &&
          std::cmp_equal(p.value_strides[d], run)) {
        run *= std::exchange(sizes.at(d), 1);
      } else {
        offsets |= p.cache_strides[d] | p.value_strides[d];
      }
    }
    const int64_t unit = widest_access(offsets | run);
    if (sizes[3] == 1) {
      sizes[3] = run / unit;
      p.cache_strides[3] = p.value_strides[3] = unit;
    }

    const int64_t tokens_per_thread = sizes[1] == 1 ? 1 : 2;
    const int64_t threads = sizes[0] * ceil_div(sizes[1], tokens_per_thread) * sizes[2] * sizes[3];
    p.threads = u32(threads);
    p.tokens = u32(sizes[1]);
    p.heads = u32(sizes[2]);
    p.units = u32(sizes[3]);
    const uint32_t group = workgroup_size(launch_.device(), 128);
    const bool scattered = position_mode != shader::IN_ORDER;
    if (scattered && unit == 16 && !positions_.is_paged())
      describe(p, u32(sizes[0]), box.item_size);
    launch_.dispatch(
        shader::kv_cache_update({.THREADS = group,
                                 .UNIT_BYTES = unit,
                                 .TOKENS = tokens_per_thread,
                                 .POSITIONS = position_mode,
                                 .INDEX_BYTES = scattered ? positions_.tensor.element_size() : 0,
                                 .RING = scattered && positions_.ring,
                                 .PAGE = page_}),
        p, ceil_div(threads, group), std::exchange(order_, runtime::Order::Independent));
  }

  // To a graph, if it writes one contiguous token of each sequence.
  void describe(const Parameters& p, uint32_t rows, int64_t item_size) {
    const uint64_t head_bytes = uint64_t{16} * p.units;
    const uint64_t row_bytes = head_bytes * p.heads;
    const bool is_dense = p.value_strides[3] == 16 && p.cache_strides[3] == 16 &&
                          (p.heads == 1 || p.value_strides[2] == head_bytes) &&
                          (rows == 1 || p.value_strides[0] == row_bytes);
    if (p.whole_length != 1 || !is_dense || p.capacity == 0 || p.cache_strides[2] > UINT32_MAX)
      return;
    const uint32_t index_bytes = u32(positions_.tensor.element_size());
    const uint64_t extent = (rows - 1) * p.cache_strides[0] +
                            (p.capacity - 1) * p.cache_strides[1] +
                            (p.heads - 1) * p.cache_strides[2] + head_bytes;
    launch_.describe(
        CacheWrite{
            .item_size = item_size,
            .rows = rows,
            .index_bytes = index_bytes,
            .ring = positions_.ring,
            .values = {p.value, rows * row_bytes},
            .cache = {p.cache, extent},
            .positions = {p.positions, (uint64_t{rows - 1} * p.position_stride + 1) * index_bytes},
            .slots = {.cache = p.cache,
                      .positions = p.positions,
                      .fault = p.fault,
                      .sequence_bytes = p.cache_strides[0],
                      .slot_bytes = p.cache_strides[1],
                      .head_bytes = static_cast<uint32_t>(p.cache_strides[2]),
                      .head_items = static_cast<uint32_t>(head_bytes / item_size),
                      .capacity = p.capacity,
                      .position_stride = p.position_stride}},
        {p.value, p.positions}, {p.cache});
  }

  runtime::Launch& launch_;
  const Positions& positions_;
  Address indices_ = 0;
  int64_t page_ = 0;
  shader::BlockTable table_{};
  runtime::Order order_ = runtime::Order::AfterEarlier;
};

Tensor as_bits(const Tensor& tensor) {
  constexpr std::array kTypes{at::kByte, at::kShort, at::kInt, at::kLong};
  return tensor.view(kTypes.at(std::countr_zero(u32(tensor.element_size()))));
}

void write_with_torch(const Tensor& cache, const Tensor& value, const Positions& positions,
                      const std::vector<int64_t>& indices) {
  const int64_t batch = value.size(0);
  const int64_t length = value.size(1);
  const int64_t capacity = positions.capacity(cache);
  if (!positions.tensor.defined()) {
    for (const Run& run : runs_from(positions, length, capacity)) {
      cache.narrow(0, 0, batch)
          .narrow(1, run.slot, run.count)
          .copy_(value.narrow(1, run.token, run.count));
    }
    return;
  }
  const auto blocks =
      positions.is_paged() ? read_indices(positions.block_table) : std::vector<int64_t>();
  std::vector<int64_t> moves;  // (sequence or block, slot, sequence, token)
  for (int64_t sequence = 0; sequence < batch; ++sequence) {
    std::unordered_set<int64_t> taken;
    for (int64_t token = length - 1; token >= 0; --token) {
      const int64_t position = positions.per_token() ? indices[sequence * length + token]
                                                     : indices[sequence % indices.size()];
      if (position == -1 || !positions.fits(position, length, capacity)) continue;
      const int64_t slot =
          (wrap(position, capacity) + (positions.per_token() ? 0 : token)) % capacity;
      const int64_t outer =
          positions.is_paged() ? blocks[(sequence * capacity + slot) / cache.size(1)] : sequence;
      if (taken.insert(slot).second && outer >= 0 && outer < cache.size(0))
        moves.insert(moves.end(), {outer, slot % cache.size(1), sequence, token});
    }
  }
  const auto columns = at::tensor(moves, at::kLong).to(cache.device()).view({-1, 4}).unbind(1);
  cache.index_put_({columns[0], columns[1]}, value.index({columns[2], columns[3]}));
}

// Room for each head's codes: with tiles one row high, they lie in order.
int8::Packed room_for_codes(const Tensor& value) {
  const int64_t rows = value.size(0) * value.size(1) * value.size(2);
  const int64_t width =
      std::clamp<int64_t>(round_up<int64_t>(value.size(3), 4), 4, int8::kMaxTileSide);
  const int64_t tiles = ceil_div(value.size(3), width);
  const int64_t code_words = rows * tiles * width / 4;
  const Tensor words = interop::empty_for_kernels({code_words + rows * (tiles + 2)},
                                                  value.options().dtype(at::kInt));
  const auto parts = words.split_with_sizes({code_words, rows * tiles, rows, rows});
  return {parts[0].view(at::kChar).view({rows, tiles, 1, width}), parts[1].view({tiles, rows}),
          parts[2].view(at::kFloat), parts[3].view(at::kFloat)};
}

}  // namespace

shader::BlockTable bind_table(runtime::Launch& launch, const Tensor& block_table, int64_t blocks) {
  return {.address = launch.dense(runtime::read(block_table)),
          .fault = launch.fault_slot(kBlockFault),
          .pages = u32(block_table.size(1)),
          .blocks = u32(blocks)};
}

Update::Update(at::TensorList caches, at::TensorList values, at::TensorList scales,
               Positions positions)
    : positions_(std::move(positions)), device_(caches.front().device()) {
  for (size_t i = 0; i < caches.size(); ++i) {
    const Tensor& value = values[i];
    if (value.numel() == 0) continue;
    if (scales.empty()) {
      copies_.push_back({caches[i], value});
      continue;
    }
    const int8::Packed& packed = to_quantize_.emplace_back(value, room_for_codes(value)).second;
    const std::array<int64_t, 4> heads{value.size(0), value.size(1), value.size(2), -1};
    copies_.push_back({caches[i], packed.data.view(heads).narrow(3, 0, value.size(3))});
    copies_.push_back({scales[i].unsqueeze(3), packed.scale.view(heads)});
  }
}

void Update::record(runtime::Launch& launch) {
  for (const auto& [value, packed] : to_quantize_)
    int8::record_quantize(launch, value, {}, {}, true, packed);
  const bool scattered = positions_.tensor.defined();
  Writer writer(launch, positions_);
  for (const Copy& copy : copies_) {
    const View cache = runtime::write(copy.cache, Layout::Strided);
    const View value = runtime::read(copy.value, Layout::Strided);
    // Codes that are staged reach their tensor only after this launch.
    const bool early = !to_quantize_.empty() && device_.is_cuda() && !launch.is_addressable(value);
    if (!scattered && device_.is_cpu()) {
      writer.copy_runs(cache, value);
    } else if (const auto addressed = early ? std::nullopt : launch.in_place(cache)) {
      scattered ? writer.scatter(*addressed, copy.cache, value) : writer.copy_runs(cache, value);
    } else if (device_.is_cpu()) {
      // Staging the whole cache would cost its size, so only the written tokens come back.
      const Tensor written = at::empty(copy.value.sizes(), copy.value.options());
      writer.copy(runtime::write(written, Layout::Strided), value);
      left_for_torch_.push_back({copy.cache, written});
    } else {
      TORCH_WARN_ONCE(
          "kv_cache_update: Vulkan cannot address this CUDA cache, so torch's own copy writes it. "
          "Make the cache with gpuops.resident(), or run with "
          "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.");
      left_for_torch_.push_back(copy);
    }
  }
}

void Update::run() {
  runtime::Launch launch(device_);
  record(launch);
  launch.finish();
  if (left_for_torch_.empty()) return;

  const std::vector<int64_t> indices =
      positions_.tensor.defined() ? read_indices(positions_.tensor) : std::vector<int64_t>();
  for (const auto& [cache, value] : left_for_torch_) {
    write_with_torch(as_bits(cache), as_bits(value), positions_, indices);
    const int64_t capacity = positions_.capacity(cache);
    for (const int64_t position : indices) {
      if (position == -1 || positions_.fits(position, value.size(1), capacity)) continue;
      runtime::defer_fault(device_, positions_.fault, position, capacity);
    }
  }
}

}  // namespace gpuops::ops::kv_cache
