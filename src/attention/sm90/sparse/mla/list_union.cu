// Makes the union of a tile's lists with a hash table in shared memory. A key is listed by the
// first token that has it, so the union's order does not depend on which thread wins a place in the
// table.
#include <bit>

#include "attention/sm90/sparse/launch.hpp"
#include "runtime/cuda.hpp"
#include "runtime/sm90/cta.cuh"
#include "runtime/sm90/scan.cuh"

namespace pagewarp::gpu::fwd::sparse::mla {
namespace {

constexpr int kUnionThreads = 1024;
constexpr int kOwnEntries = kMaxUnionEntries / kUnionThreads;
constexpr int kMaxPlaces = 2 * kMaxUnionEntries;
constexpr int kNone = -1;

struct Source {
  SlotLists slots;
  int hash_bits;
};

struct UnionParams {
  Source sources[2];
  ListUnions unions;
  int tokens;
  int tile_tokens;
  bool has_margin;
};

/// For each slot, a byte with a bit for each token that lists it. It is at most half full.
class SlotTable {
 public:
  PAGEWARP_DEVICE void clear(int bits) {
    for (int i = threadIdx.x; i < (1 << bits) / 4; i += kUnionThreads) {
      reinterpret_cast<int4*>(slots_)[i] = {kNone, kNone, kNone, kNone};
      tokens_[i] = 0;
    }
  }

  PAGEWARP_DEVICE int place_of(int slot, int bits) {
    constexpr uint32_t kGoldenRatio = 0x9E3779B9;
    for (int place = slot * kGoldenRatio >> (32 - bits);; place = (place + 1) & ((1 << bits) - 1)) {
      const int found = atomicCAS(&slots_[place], kNone, slot);
      if (found == kNone || found == slot) return place;
    }
  }

  /// Returns whether the token was there already.
  PAGEWARP_DEVICE bool add_token(int place, int token) {
    const uint32_t bit = 1U << (place % 4 * 8 + token);
    return (atomicOr(&tokens_[place / 4], bit) & bit) != 0;
  }

  PAGEWARP_DEVICE int slot_at(int place) const { return slots_[place]; }
  PAGEWARP_DEVICE int tokens_at(int place) const {
    return reinterpret_cast<const uint8_t*>(tokens_)[place];
  }

 private:
  alignas(16) int slots_[kMaxPlaces];
  uint32_t tokens_[kMaxPlaces / 4];
};

struct UnionMemory {
  SlotTable table;
  uint8_t listed_by[kMaxUnionEntries];  ///< The tokens of each of the union's entries.
  CtaScan::Storage scan;
};

/// A tile's tokens divide the threads evenly.
struct Worker {
  int token;  ///< In the tile.
  int stride;
  int first;

  PAGEWARP_DEVICE explicit Worker(int tile_tokens)
      : token(fresh_thread_index() * tile_tokens / kUnionThreads),
        stride(uniform(kUnionThreads / tile_tokens)),
        first(fresh_thread_index() - token * stride) {}

  PAGEWARP_DEVICE int entry(int i) const { return first + i * stride; }
};

/// Writes one source's union to `entries`, and returns its size. `list` is the worker's token's.
PAGEWARP_DEVICE int unite(const Source& source, KeyList list, Worker worker, UnionMemory& shared,
                          CtaScan& scan, int32_t* entries) {
  int own[kOwnEntries];  // First a slot, and then its place in the table.
  PAGEWARP_UNROLL
  for (int i = 0; i < kOwnEntries; ++i) {
    own[i] = worker.entry(i) < list.size ? list.entries[worker.entry(i)] : kNone;
  }
  SlotTable& table = shared.table;
  table.clear(source.hash_bits);
  __syncthreads();

  bool repeats = false;
  PAGEWARP_UNROLL
  for (int& entry : own) {
    entry = source.slots.cache.holds(entry) ? table.place_of(entry, source.hash_bits) : kNone;
    if (entry != kNone) repeats |= table.add_token(entry, worker.token);
    __syncwarp();  // Or lanes that probed for longer would go through the later entries apart.
  }
  // A slot counts as often as a list has it, which no mask can say. The lists are then only joined.
  const int others = __syncthreads_or(repeats) != 0 ? 0 : ~0;
  const int token_bit = 1 << worker.token;

  int count = 0;
  PAGEWARP_UNROLL
  for (int& place : own) {
    if (place != kNone && (table.tokens_at(place) & others & (token_bit - 1)) != 0) place = kNone;
    count += place != kNone;
  }
  auto [next, size] = scan.of(count);
  PAGEWARP_UNROLL
  for (const int place : own) {
    if (place == kNone) continue;
    entries[next] = table.slot_at(place);
    shared.listed_by[next++] = (table.tokens_at(place) & others) | token_bit;
  }
  __syncthreads();
  return size;
}

/// Transposes the entries' tokens into the tokens' masks, half a block at a time.
PAGEWARP_DEVICE void write_masks(const uint8_t* listed_by, int size, BlockMasks* masks) {
  for (int key = threadIdx.x; key < ceil_div(size, kBlockKeys) * kBlockKeys; key += kUnionThreads) {
    const int tokens = key < size ? listed_by[key] : 0;
    uint32_t own = 0;  // Lane i keeps token i's.
    PAGEWARP_UNROLL
    for (int token = 0; token < kMaxUnionTokens; ++token) {
      const uint32_t unlisted = __ballot_sync(kWholeWarp, (tokens >> token & 1) == 0);
      own = lane_index() == token ? unlisted : own;
    }
    auto* halves = reinterpret_cast<uint32_t*>(masks[key / kBlockKeys].unlisted);
    if (lane_index() < kMaxUnionTokens)
      halves[2 * lane_index() + key % kBlockKeys / kWarpThreads] = own;
  }
}

__global__ void __launch_bounds__(kUnionThreads, 1)
    list_union_kernel(const __grid_constant__ UnionParams params) {
  auto& shared = shared_memory<UnionMemory>();
  const ListUnions& unions = params.unions;
  CtaScan scan(shared.scan);
  allow_next_grid_unless(params.has_margin);
  ptx::wait_for_earlier_grids();
#pragma unroll 1
  for (int tile = blockIdx.x; tile * params.tile_tokens < params.tokens; tile += gridDim.x) {
    BlockMasks* masks = unions.masks_of(tile);
#pragma unroll 1
    for (int index = 0; index < 2; ++index) {
      const Source& source = params.sources[index];
      const int64_t room = params.tile_tokens * source.slots.lists.top;
      if (room == 0) continue;
      const Worker worker(params.tile_tokens);
      const int token = tile * params.tile_tokens + worker.token;
      const KeyList list = token < params.tokens ? source.slots.lists.of({0, token}, 0) : KeyList{};
      const int size =
          unite(source, list, worker, shared, scan, unions.entries[index] + tile * room);
      if (threadIdx.x == 0) unions.counts[index][tile] = size;
      write_masks(shared.listed_by, size, masks);
      masks += ceil_div(size, kBlockKeys);
    }
  }
}

}  // namespace

void launch_unions(const Call& call, const std::array<SlotLists, 2>& sources,
                   const ListUnions& unions) {
  const int tile_tokens = call.schedule.tile_tokens;
  const auto source = [&](const SlotLists& slots) {
    // A warp probes for as long as its unluckiest lane, so a table that is a quarter full pays.
    const int places = lesser(4 * tile_tokens * slots.lists.top, kMaxPlaces);
    return Source{slots, static_cast<int>(std::bit_width<unsigned>(places - 1))};
  };
  const auto tokens = static_cast<int>(call.problem.q.tokens());
  launch_with_shared<list_union_kernel, UnionMemory>(
      {.ctas = lesser(ceil_div(tokens, tile_tokens), call.sms), .threads = kUnionThreads},
      UnionParams{
          {source(sources[0]), source(sources[1])}, unions, tokens, tile_tokens, call.has_margin},
      call.stream);
}

}  // namespace pagewarp::gpu::fwd::sparse::mla
