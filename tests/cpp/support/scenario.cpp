#include "scenario.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "random.hpp"

namespace pagewarp::test {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Where sequences of these lengths start, with `spare` slots before, between and after them.
std::vector<int32_t> offsets_of(const std::vector<int32_t>& lengths, int spare) {
  std::vector<int32_t> offsets{spare};
  for (const int length : lengths) offsets.push_back(offsets.back() + length + spare);
  return offsets;
}

int64_t element_count(const Tensor& tensor) {
  return std::accumulate(tensor.shape.begin(), tensor.shape.begin() + tensor.rank, int64_t{1},
                         std::multiplies());
}

}  // namespace

Values noise(int seed) {
  return [seed](Element at) {
    uint64_t hash = seed;
    for (const int part : {at.request, at.token, at.head, at.column}) {
      hash = (hash + part + 1) * 0x9e3779b97f4a7c15;
      hash ^= hash >> 31;
    }
    return (static_cast<double>(hash % 129) - 64) / 32;
  };
}

Values constant(double value) {
  return [value](Element /*at*/) { return value; };
}

double Scenario::sink(int head) const { return sinks ? head % 7 - 2.5 : -kInfinity; }

Row reference_row(const Scenario& scenario, int request, int token, int head) {
  const auto [queries, keys] = scenario.requests[request];
  const int kv_head = head / scenario.group;
  const double scale = scenario.scale ? *scenario.scale : 1 / std::sqrt(scenario.dim);

  std::vector<std::pair<int, double>> logits;
  double max = scenario.sink(head);
  for (int key = 0; token < queries && key < keys; ++key) {
    if (!scenario.mask.sees(token, queries, key, keys)) continue;
    double logit = 0;
    for (int i = 0; i < scenario.dim; ++i) {
      logit += scenario.q({request, token, head, i}) * scenario.k({request, key, kv_head, i});
    }
    logit *= scale;
    if (scenario.softcap > 0) logit = scenario.softcap * std::tanh(logit / scenario.softcap);
    logits.emplace_back(key, logit);
    max = std::max(max, logit);
  }

  Row row{.out = std::vector<double>(scenario.value_dim), .lse = scenario.sink(head)};
  if (logits.empty()) return row;
  double sum = std::exp(scenario.sink(head) - max);
  for (const auto& [key, logit] : logits) sum += std::exp(logit - max);
  for (const auto& [key, logit] : logits) {
    const double weight = std::exp(logit - max) / sum;
    for (int i = 0; i < scenario.value_dim; ++i) {
      row.out[i] += weight * scenario.v({request, key, kv_head, i});
    }
  }
  row.lse = max + std::log(sum);
  return row;
}

Call::Call(const Scenario& scenario, const Arrangement& arrangement)
    : scenario_(scenario), arrangement_(arrangement) {
  store_queries();
  store_keys(store_key_indices());
  if (scenario.sinks) {
    sinks_ = HostTensor(*scenario.sinks, {scenario.heads()});
    for (int head = 0; head < scenario.heads(); ++head) sinks_.set({head}, scenario.sink(head));
  }
}

void Call::store_queries() {
  std::vector<int32_t> lengths(batch());
  std::ranges::transform(scenario_.requests, lengths.begin(), &Request::queries);
  const int spare = arrangement_.spare_tokens;
  query_offsets_ = offsets_of(lengths, spare);
  if (packed_queries()) cu_seqlens_q_ = HostTensor(query_offsets_);
  if (!packed_queries() || spare > 0) seqused_q_ = HostTensor(lengths);

  const int pages = packed_queries() ? 1 : batch();
  const int tokens = (packed_queries() ? query_offsets_.back() : std::ranges::max(lengths)) + spare;
  const int heads = scenario_.heads();
  const Strides strides = arrangement_.strides;
  q_ = HostTensor(scenario_.dtype, {pages, tokens, heads, scenario_.dim}, strides);
  out_ = HostTensor(scenario_.dtype, {pages, tokens, heads, scenario_.value_dim}, strides);
  lse_ = HostTensor(DType::float32, {pages, heads, tokens}, strides);

  for (int request = 0; request < batch(); ++request) {
    const int page = packed_queries() ? 0 : request;
    const int first = packed_queries() ? query_offsets_[request] : 0;
    for (int row = 0; row < lengths[request] * heads; ++row) {
      const int token = row / heads;
      const int head = row % heads;
      for (int i = 0; i < scenario_.dim; ++i) {
        q_.set({page, first + token, head, i}, scenario_.q({request, token, head, i}));
      }
    }
  }
}

Call::KeySlots Call::store_key_indices() {
  const bool packed = arrangement_.keys == Storage::packed;
  const int spare = arrangement_.spare_tokens;
  Random random(batch());

  KeySlots slots;
  std::vector<int32_t> used;
  for (const Request& request : scenario_.requests) {
    slots.pads.push_back(random.between(0, arrangement_.left_pad));
    used.push_back(slots.pads.back() + request.keys);
  }
  slots.offsets = offsets_of(used, spare);
  slots.capacity = (packed ? slots.offsets.back() : std::ranges::max(used)) + spare;
  if (arrangement_.left_pad > 0) cache_leftpad_ = HostTensor(slots.pads);
  if (packed || (arrangement_.keys == Storage::paged && spare == 0)) {
    cu_seqlens_k_ = HostTensor(slots.offsets);
  }
  if (!cu_seqlens_k_.view() || spare > 0) seqused_k_ = HostTensor(used);

  const bool shuffled = arrangement_.shuffled_rows && !packed;
  slots.row_count = shuffled ? batch() + 2 : batch();
  slots.rows = random.permutation(slots.row_count);
  if (!shuffled) std::ranges::sort(slots.rows);
  slots.rows.resize(batch());
  if (shuffled) cache_batch_idx_ = HostTensor(slots.rows);
  return slots;
}

void Call::store_keys(const KeySlots& slots) {
  // A dense cache has a page for each row, and a packed one has a single page.
  const bool packed = arrangement_.keys == Storage::packed;
  const bool paged = arrangement_.keys == Storage::paged;
  const int page_size = paged ? arrangement_.page_size : slots.capacity;
  const int columns = paged ? ceil_div(slots.capacity, page_size) : 1;
  const int pages = packed ? 1 : slots.row_count * columns;
  const Strides strides = arrangement_.strides;
  const int heads = scenario_.kv_heads;
  k_ = HostTensor(scenario_.dtype, {pages, page_size, heads, scenario_.dim}, strides);
  v_ = HostTensor(scenario_.dtype, {pages, page_size, heads, scenario_.value_dim});
  if (paged) page_table_ = HostTensor(DType::int32, {slots.row_count, columns}, strides);
  const std::vector<int> page_ids = Random(pages).permutation(pages);

  for (int request = 0; request < batch(); ++request) {
    const int row = slots.rows[request];
    for (int key = 0; key < scenario_.requests[request].keys; ++key) {
      if (!is_seen(scenario_.requests[request], key)) continue;
      const int slot = slots.pads[request] + key;
      if (paged) {
        const int page = page_ids[row * columns + slot / page_size];
        page_table_.set({row, slot / page_size}, page);
        store_key(request, key, page, slot % page_size);
      } else if (packed) {
        store_key(request, key, 0, slots.offsets[request] + slot);
      } else {
        store_key(request, key, row, slot);
      }
    }
  }
}

void Call::store_key(int request, int key, int page, int token) {
  for (int head = 0; head < scenario_.kv_heads; ++head) {
    for (int i = 0; i < scenario_.dim; ++i) {
      k_.set({page, token, head, i}, scenario_.k({request, key, head, i}));
    }
    for (int i = 0; i < scenario_.value_dim; ++i) {
      v_.set({page, token, head, i}, scenario_.v({request, key, head, i}));
    }
  }
}

bool Call::is_seen(const Request& request, int key) const {
  for (int query = 0; query < request.queries; ++query) {
    if (scenario_.mask.sees(query, request.queries, key, request.keys)) return true;
  }
  return false;
}

AttentionArgs Call::args() const {
  const auto view = [](const HostTensor& tensor, Storage storage) {
    return storage == Storage::packed ? tensor.squeezed() : tensor.view();
  };
  const MaskRule& mask = scenario_.mask;
  const bool causal = mask.right == 0;
  return {.q = view(q_, arrangement_.queries),
          .k = view(k_, arrangement_.keys),
          .v = view(v_, arrangement_.keys),
          .out = view(out_, arrangement_.queries),
          .lse = view(lse_, arrangement_.queries),
          .cu_seqlens_q = cu_seqlens_q_.view(),
          .cu_seqlens_k = cu_seqlens_k_.view(),
          .seqused_q = seqused_q_.view(),
          .seqused_k = seqused_k_.view(),
          .cache_leftpad = cache_leftpad_.view(),
          .cache_batch_idx = cache_batch_idx_.view(),
          .page_table = page_table_.view(),
          .causal = causal,
          // As transformers passes it: `causal` must override the right side.
          .window = {.left = mask.left, .right = causal ? mask.left : mask.right},
          .chunk = mask.chunk,
          .scale = scenario_.scale,
          .softcap = scenario_.softcap,
          .sinks = sinks_.view()};
}

void Call::for_each_row(const std::function<void(int, int, int, const Row&)>& visit) const {
  const auto shape = out_.view().shape;
  Row row{.out = std::vector<double>(scenario_.value_dim), .lse = 0};
  for (int page = 0; page < shape[0]; ++page) {
    for (int slot = 0; slot < shape[1]; ++slot) {
      int request = page;
      int token = slot;
      if (packed_queries()) {
        // Rows outside the offsets count as unused tokens of the nearest request.
        const auto next = std::ranges::upper_bound(query_offsets_, slot);
        request = std::clamp(static_cast<int>(next - query_offsets_.begin()) - 1, 0, batch() - 1);
        token = slot < query_offsets_[0] ? kMaxInt : slot - query_offsets_[request];
      }
      for (int head = 0; head < shape[2]; ++head) {
        for (int i = 0; i < shape[3]; ++i) row.out[i] = out_.get({page, slot, head, i});
        row.lse = lse_.get({page, head, slot});
        visit(request, token, head, row);
      }
    }
  }
}

std::vector<Row> Call::used_rows() const {
  std::vector<Row> rows;
  for_each_row([&](int request, int token, int /*head*/, const Row& row) {
    if (token < scenario_.requests[request].queries) rows.push_back(row);
  });
  return rows;
}

bool Call::wrote_only_its_outputs() const {
  return out_.written() == element_count(out_.view()) &&
         lse_.written() == element_count(lse_.view());
}

}  // namespace pagewarp::test
