#include <ATen/ops/empty.h>

#include "device/registration.h"
#include "ops/aten/scan/op.h"
#include "ops/dtypes.h"
#include "ops/lines.h"
#include "ops/sliced_dispatch.h"
#include "shaders/scan/scan.comp"

namespace gpuops::ops::scan {
namespace {

namespace shader = shaders::scan;

constexpr int64_t kTotalBytes = 8;
// Enough neighbouring columns for whole memory transactions, which leaves some threads for lanes.
constexpr int64_t kMostColumns = 16;

uint32_t threads_for(const DeviceInfo& device) {
  const int64_t fitting = device.max_shared_bytes / (kTotalBytes * (shader::ITEMS + 2));
  const int64_t most = std::min<int64_t>(device.tuning.widest_group, std::bit_floor(u32(fitting)));
  return workgroup_size(device, 256, most);
}

// The kernel's steps over one set of lines.
class Scanner {
 public:
  Scanner(runtime::Launch& launch, shader::Constants constants, Lines lines, bool of_totals = false)
      : launch_(launch), constants_(constants), lines_(lines), of_totals_(of_totals) {
    const int64_t threads = constants_.THREADS = threads_for(launch.device());
    const auto covering = [](int64_t wanted, int64_t most) {
      return std::bit_ceil(u32(std::min(wanted, most)));
    };
    lanes_ = covering(ceil_div(lines.length, shader::ITEMS),
                      threads / covering(lines.inner, kMostColumns));
    columns_ = covering(lines.inner, threads / lanes_);
    tiles_ = ceil_div(lines.length, int64_t{lanes_} * shader::ITEMS);
  }

  int64_t tiles() const { return tiles_; }

  // Fills `totals`, [outer, tiles, inner], with those of each line up to the end of each tile.
  void scan_tile_totals(Address source, Address totals) const {
    dispatch(shader::TILE_TOTALS, source, totals, totals);
    if (tiles_ == 1) return;
    Scanner(launch_, constants_, {lines_.outer, tiles_, lines_.inner}, true).scan(totals, totals);
  }

  void scan(Address source, Address result) const {
    Address totals = source;  // not read, for one tile
    if (tiles_ > 1) {
      totals = launch_.scratch(lines_.count() * tiles_ * kTotalBytes);
      scan_tile_totals(source, totals);
    }
    dispatch(shader::PREFIXES, source, result, totals);
  }

  void dispatch(uint32_t writes, Address source, Address result, Address scanned_totals) const {
    const int64_t threads = constants_.THREADS;
    const int64_t column_groups = ceil_div(lines_.inner, columns_);
    const int64_t slabs = threads / lanes_ / columns_;
    dispatch_sliced(launch_, shader::scan(constants_),
                    {.source = source,
                     .result = result,
                     .scanned_totals = scanned_totals,
                     .line_length = static_cast<uint64_t>(lines_.length),
                     .outer = u32(lines_.outer),
                     .inner = u32(lines_.inner),
                     .tiles = u32(tiles_),
                     .column_groups = u32(column_groups),
                     .lane_bits = u32(std::countr_zero(lanes_)),
                     .column_bits = u32(std::countr_zero(columns_)),
                     .writes = writes,
                     .of_totals = of_totals_},
                    ceil_div(lines_.outer, slabs) * tiles_ * column_groups,
                    threads * shader::ITEMS * 2 * kTotalBytes);
  }

 private:
  runtime::Launch& launch_;
  shader::Constants constants_;
  Lines lines_;
  bool of_totals_;
  uint32_t lanes_;
  uint32_t columns_;
  int64_t tiles_;
};

}  // namespace

void launch_scan(const Tensor& source, const Tensor& result, int64_t dim, uint32_t combine) {
  if (result.numel() == 0) return;
  const Lines lines = lines_along(source.sizes(), dim);
  device::decline_if(std::max(lines.outer, lines.inner) > INT32_MAX);
  const shader::Constants constants{.TYPE = shader_type(result.scalar_type()),
                                    .SOURCE_TYPE = shader_type(source.scalar_type()),
                                    .COMBINE = combine};
  runtime::Launch launch(source.device());
  Scanner(launch, constants, lines)
      .scan(launch.dense(runtime::read(source)), launch.dense(runtime::write(result)));
  launch.finish();
}

Tensor nonzero_positions(const Tensor& tensor) {
  const at::TensorOptions longs = tensor.options().dtype(at::kLong);
  if (tensor.numel() == 0) return at::empty({0}, longs);
  const Tensor source = tensor.contiguous();
  const Lines line{.length = source.numel()};
  const shader::Constants constants{.TYPE = INT64,
                                    .SOURCE_TYPE = shader_type(source.scalar_type()),
                                    .COMBINE = shaders::combine::SUM,
                                    .COUNTS = true};

  runtime::Launch counting(source.device());
  const Scanner counter(counting, constants, line);
  const Tensor counts = at::empty({counter.tiles()}, longs);
  counter.scan_tile_totals(counting.dense(runtime::read(source)),
                           counting.dense(runtime::write(counts)));
  counting.finish();

  Tensor positions = at::empty({counts[-1].item<int64_t>()}, longs);
  if (positions.numel() == 0) return positions;
  runtime::Launch listing(source.device());
  Scanner(listing, constants, line)
      .dispatch(shader::POSITIONS, listing.dense(runtime::read(source)),
                listing.dense(runtime::write(positions)), listing.dense(runtime::read(counts)));
  listing.finish();
  return positions;
}

}  // namespace gpuops::ops::scan
