#include "hub/hub_tensor.h"

#include "tests/helpers/parity.h"

#include <gmock/gmock.h>

namespace braid::train {
namespace {

/// Expects that each place reads its part out of `stored`, and that the parts, last first, assemble to `stored`.
void expect_round_trip(const at::Tensor& stored, const std::vector<HubTensor>& places, const Tensors& parts) {
  HubTensorAssembler assembler;
  for (size_t i = places.size(); i-- > 0;) {
    EXPECT_EQ(places[i].stored_shape(parts[i].sizes()), stored.sizes().vec());
    EXPECT_TRUE(places[i].read(stored).equal(parts[i])) << i;
    const std::optional<at::Tensor> whole = assembler.add(places[i], parts[i]);
    ASSERT_EQ(whole.has_value(), i == 0);
    EXPECT_TRUE(!whole || (whole->equal(stored) && whole->is_contiguous()));
  }
}

std::vector<HubTensor> places_of_parts(HubTensor place) {
  std::vector<HubTensor> places;
  for (place.part = 0; place.part < place.part_rows.size(); ++place.part) places.push_back(place);
  return places;
}

TEST(HubTensor, APlainOrTransposedParameterIsAViewOfTheFile) {
  const at::Tensor square = test::random({4, 4}, 1);
  expect_round_trip(square, {{.name = "w"}}, {square});
  expect_round_trip(square, {{.name = "w", .transposed = true}}, {square.t()});
  const HubTensor part{.name = "w", .transposed = true, .part_rows = {1, 3}, .part = 1};
  EXPECT_TRUE(part.read(square).is_alias_of(square));
}

TEST(HubTensor, PartsOfUnequalSizeFollowEachOtherInAFusedModule) {
  const DecoderConfig model =
      DecoderConfig{.vocab_size = 5, .dim = 12, .layers = 1, .heads = 6, .kv_heads = 2, .ffn_dim = 7}.resolved();
  const HubLayout phi3{.qkv = "qkv_proj", .gate_up = "gate_up_proj"};
  const auto place = [&](const char* module) { return phi3.place(model, fmt::format("layers.0.{}.weight", module)); };
  const Tensors qkv = {test::random({12, 12}, 1), test::random({4, 12}, 2), test::random({4, 12}, 3)};
  expect_round_trip(at::cat(qkv), {place("self_attn.q_proj"), place("self_attn.k_proj"), place("self_attn.v_proj")},
                    qkv);
  const Tensors gate_up = {test::random({7, 12}, 4), test::random({7, 12}, 5)};
  expect_round_trip(at::cat(gate_up), {place("mlp.gate_proj"), place("mlp.up_proj")}, gate_up);
  EXPECT_EQ(place("self_attn.k_proj").name, "model.layers.0.self_attn.qkv_proj.weight");
  EXPECT_EQ(place("mlp.up_proj").name, "model.layers.0.mlp.gate_up_proj.weight");
  EXPECT_EQ(place("mlp.down_proj").name, "model.layers.0.mlp.down_proj.weight");
}

TEST(HubTensor, EachGroupHasAShareOfEveryPart) {
  for (const std::vector<int64_t>& row : {std::vector<int64_t>{}, {5}}) {
    const auto rows = [&](int64_t count) {
      std::vector<int64_t> shape = row;
      shape.insert(shape.begin(), count);
      return test::random(shape, count);
    };
    const at::Tensor query = rows(6);
    const at::Tensor key = rows(2);
    const at::Tensor stored = at::cat({query.slice(0, 0, 3), key.slice(0, 0, 1), query.slice(0, 3), key.slice(0, 1)});
    expect_round_trip(stored, places_of_parts({.name = "w", .part_rows = {6, 2}, .groups = 2}), {query, key});
  }
}

TEST(HubTensor, AStackOfTransposedMatricesMayHaveInterleavedParts) {
  const at::Tensor stored = test::random({3, 4, 10}, 1);
  std::vector<HubTensor> places;
  Tensors parts;
  for (int64_t expert = 0; expert < 3; ++expert) {
    for (const HubTensor& place : places_of_parts(
             {.name = "w", .stacked = 3, .index = expert, .transposed = true, .part_rows = {5, 5}, .groups = 5})) {
      places.push_back(place);
      parts.push_back(stored[expert].slice(1, static_cast<int64_t>(place.part), {}, 2).t());
    }
  }
  expect_round_trip(stored, places, parts);
}

}  // namespace
}  // namespace braid::train
