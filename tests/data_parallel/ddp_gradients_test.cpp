#include <braid/comm/mesh.h>
#include <braid/ops/ops.h>
#include <braid/pipeline/pipeline.h>

#include "tests/data_parallel/ddp_fixture.h"

#include <ATen/autocast_mode.h>

#include <bit>

namespace braid::test {
namespace {

TEST(DataParallel, MatchesHandAveragedGradientsWithOneAllReduceForEachBucket) {
  for (const auto& [ranks, backend] : {std::pair{1, Backend::Shm}, {2, Backend::Gloo}, {3, Backend::Shm}}) {
    const auto body = [](const Group& world) {
      MlpStack model(3, /*seed=*/world.rank());
      MlpStack reference(3);
      DataParallel ddp(model, world, {.bucket_bytes = kMlpBytes});
      torch::optim::SGD optimizer(model->parameters(), torch::optim::SGDOptions(0.02).momentum(0.9));
      torch::optim::SGD by_hand(reference->parameters(), torch::optim::SGDOptions(0.02).momentum(0.9));

      for (int step = 0; step < 4; ++step) {
        optimizer.zero_grad(/*set_to_none=*/step % 2 == 0);
        by_hand.zero_grad();
        {
          const CommCounter counter;
          loss_of(model(rows(world.rank(), step))).backward();
          // Three buckets, a byte for each of the 18 parameters that says whether it was used, and the weights'
          // fingerprint.
          const CommCounter::Tally expected{.count = 3 + 1, .bytes = (3 * kMlpBytes) + 18 + 64};
          EXPECT_EQ(counter.total(), world.size() > 1 ? expected : CommCounter::Tally());
          EXPECT_EQ(all_reduces(counter), counter.total().count);
        }
        loss_of(reference(rows(world.rank(), step))).backward();
        average_by_hand(*reference, world);
        expect_gradients(ddp.parameters(), parameters(*reference));
        optimizer.step();
        by_hand.step();
      }
      expect_values(ddp.parameters(), parameters(*reference));
      for (const at::Tensor& parameter : model->parameters()) EXPECT_TRUE(same_on_all_ranks(parameter, world));
    };
    on_ranks(ranks, body, backend);
  }
}

TEST(DataParallel, AccumulatesInAnyMixOfSynchronisingAndLocalPasses) {
  on_ranks(2, [](const Group& world) {
    MlpStack model(2);
    MlpStack reference(2);
    DataParallel ddp(model, world, {.bucket_bytes = kMlpBytes});
    int batch = 0;
    for (int pattern = 0; pattern < 8; ++pattern) {
      for (int microbatch = 0; microbatch < 4; ++microbatch, ++batch) {
        const bool local = ((pattern >> microbatch) & 1) != 0;
        const CommCounter counter;
        const auto scope = ddp.no_sync(local);
        loss_of(ddp(rows(world.rank(), batch))).backward();
        EXPECT_EQ(counter.total().count, local ? 0 : 3);
        loss_of(reference(rows(world.rank(), batch))).backward();
      }
      average_by_hand(*reference, world);
      expect_gradients(ddp.parameters(), parameters(*reference));
      descend(ddp.parameters(), 0.005);
      descend(parameters(*reference), 0.005);
    }
  });
}

TEST(DataParallel, SendsBucketsOfViewsWhileBackwardRuns) {
  on_ranks(2, [](const Group& world) {
    Branching model(4);
    std::vector<GradientBucket> sent;
    const auto note = [&](const GradientBucket& bucket) { return all_reduce_hook(sent.emplace_back(bucket)); };
    DataParallel ddp(model, world, {.bucket_bytes = kMlpBytes, .gradient_hook = note});

    for (int step = 0; step < 2; ++step) {
      sent.clear();
      const at::Tensor hidden = ddp(rows(world.rank(), step), std::vector{0});
      size_t sent_before_first_layer = 0;
      hidden.register_hook([&](const at::Tensor& /*gradient*/) { sent_before_first_layer = sent.size(); });
      loss_of(ddp(hidden, std::vector{1, 2})).backward();
      // The unused last layer holds the others up only until it is known to be unused.
      EXPECT_EQ(sent_before_first_layer, step == 0 ? 0 : 3);
    }
    ASSERT_EQ(sent.size(), 4);
    for (const GradientBucket& bucket : std::span(sent).subspan(1)) {
      EXPECT_EQ(bucket.step, 1);
      for (const Parameter& parameter : bucket.parameters)
        EXPECT_TRUE(parameter.tensor().grad().is_alias_of(bucket.flat));
    }
  });
}

TEST(DataParallel, ReducesWhatOnlySomeRanksUseAndSkipsWhatNoneDoes) {
  on_ranks(3, [](const Group& world) {
    Branching model(4);
    Branching reference(4);
    DataParallel ddp(model, world, {.bucket_bytes = kMlpBytes});
    for (int step = 0; step < 12; ++step) {
      // Any path through the first three MLPs, with repeats. The empty one reaches no parameter at all.
      const at::Tensor draws =
          (random({(step + world.rank()) % 4}, (10 * step) + world.rank()) * 100).abs().to(at::kInt) % 3;
      const std::vector<int> path(draws.data_ptr<int>(), draws.data_ptr<int>() + draws.numel());
      const at::Tensor input = rows(world.rank(), step).requires_grad_() * 2;
      loss_of(reference.forward(input, path)).backward({}, /*retain_graph=*/true);
      loss_of(ddp(input, path)).backward();
      average_by_hand(reference, world);
      expect_gradients(ddp.parameters(), parameters(reference));
      EXPECT_FALSE(model.parameters().back().grad().defined());
      model.zero_grad();
      reference.zero_grad();
    }
  });
}

TEST(DataParallel, ReducesAParameterThatOnlyALocalPassUsed) {
  on_ranks(2, [](const Group& world) {
    Branching model(2);
    Branching reference(2);
    DataParallel ddp(model, world);
    const std::vector<int> first_path{world.rank()};
    {
      const auto local = ddp.no_sync();
      loss_of(ddp(rows(world.rank(), 0), first_path)).backward();
    }
    loss_of(ddp(rows(world.rank(), 1), std::vector{0})).backward();

    loss_of(reference.forward(rows(world.rank(), 0), first_path)).backward();
    loss_of(reference.forward(rows(world.rank(), 1), {0})).backward();
    average_by_hand(reference, world);
    EXPECT_TRUE(model.parameters().back().grad().defined());
    expect_gradients(ddp.parameters(), parameters(reference));
  });
}

// Runs `mlp` again in backward, with an engine run of its own: the way that users write checkpointing.
struct Reentrant : torch::autograd::Function<Reentrant> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x, MlpImpl* mlp) {
    context->save_for_backward({x});
    context->saved_data["mlp"] = std::bit_cast<int64_t>(mlp);
    return mlp->forward(x);
  }
  static Tensors backward(torch::autograd::AutogradContext* context, Tensors gradients) {
    const at::AutoGradMode with_graph(true);
    const at::Tensor x = context->get_saved_variables()[0].detach().requires_grad_();
    std::bit_cast<MlpImpl*>(context->saved_data["mlp"].toInt())->forward(x).backward(gradients[0]);
    return {x.grad(), {}};
  }
};

TEST(DataParallel, AddsAGradientThatArrivesAfterItsBucketHasGone) {
  on_ranks(2, [](const Group& world) {
    Branching model(2);
    Branching reference(2);
    DataParallel ddp(model, world, {.bucket_bytes = kMlpBytes});
    const std::vector<int> path = world.rank() == 0 ? std::vector{1, 0, 1} : std::vector{0, 1};
    for (int step = 0; step < 2; ++step) {
      {
        const CommCounter counter;
        at::Tensor x = rows(world.rank(), step).requires_grad_();
        for (const int i : path) x = Reentrant::apply(x, model.layers[i]->as<Mlp>());
        loss_of(x).backward();
        EXPECT_EQ(all_reduces(counter), step == 0 ? 4 : 3);
      }
      loss_of(reference.forward(rows(world.rank(), step), path)).backward();
      average_by_hand(reference, world);
      expect_gradients(ddp.parameters(), parameters(reference));
    }
  });
}

TEST(DataParallel, FollowsParametersThatAreFrozenAndThawed) {
  on_ranks(2, [](const Group& world) {
    MlpStack model(2);
    MlpStack reference(2);
    const auto freeze_only = [&](int frozen) {
      for (const MlpStack& stack : {model, reference}) {
        for (int i = 0; i < 2; ++i) {
          for (const at::Tensor& parameter : stack->layers->ptr(i)->parameters())
            parameter.set_requires_grad(i != frozen);
        }
        stack.ptr()->zero_grad();
      }
    };
    freeze_only(0);
    DataParallel ddp(model, world, {.bucket_bytes = kMlpBytes});
    for (const int frozen : {0, -1, 1}) {
      freeze_only(frozen);
      const CommCounter counter;
      loss_of(model(rows(world.rank(), 0))).backward();
      EXPECT_EQ(all_reduces(counter), frozen < 0 ? 3 : 2);
      loss_of(reference(rows(world.rank(), 0))).backward();
      average_by_hand(*reference, world);
      expect_gradients(ddp.parameters(), parameters(*reference));
    }
  });
}

TEST(DataParallel, WeightsGiveTheMeanOverAllValidTokens) {
  // The valid rows of each rank's two microbatches.
  static constexpr std::array<std::array<int, 2>, 3> kValid{{{4, 1}, {0, 0}, {0, 2}}};
  const auto targets = [](int rank, int microbatch) {
    return torch::arange(4).masked_fill(torch::arange(4) >= kValid[rank][microbatch], -100);
  };
  const auto summed_loss = [&](MlpStack& model, int rank, int microbatch) {
    return at::cross_entropy_loss(model(rows(rank, microbatch)), targets(rank, microbatch), {}, at::Reduction::Sum);
  };
  on_ranks(3, [&](const Group& world) {
    MlpStack reference(2);
    for (int i = 0; i < 6; ++i) (summed_loss(reference, i / 2, i % 2) / 7).backward();

    MlpStack model(2);
    DataParallel ddp(model, world);
    const int tokens = kValid[world.rank()][0] + kValid[world.rank()][1];
    ddp.set_weight(tokens);
    for (int microbatch = 0; microbatch < 2; ++microbatch) {
      const auto scope = ddp.no_sync(microbatch == 0);
      (summed_loss(model, world.rank(), microbatch) / tokens).backward();
    }
    expect_gradients(ddp.parameters(), parameters(*reference));

    model->zero_grad();
    ddp.set_weight(0);
    (summed_loss(model, world.rank(), 0) / 0).backward();
    for (const at::Tensor& parameter : model->parameters()) EXPECT_EQ(parameter.grad().count_nonzero().item<int>(), 0);

    const CommCounter counter;
    loss_of(model(rows(world.rank(), 0))).backward();
    EXPECT_EQ(counter.total().count, 2) << "a weight holds for one reduction";
  });
}

struct Menagerie : torch::nn::Module {
  Menagerie() {
    randomize(*this, 0);
    convolution->weight.set_data(convolution->weight.contiguous(at::MemoryFormat::ChannelsLast));
    register_parameter("tied", table->weight);
    register_parameter("integer", torch::arange(3), /*requires_grad=*/false);
  }
  std::tuple<at::Tensor, Tensors> forward(int seed) {
    return {convolution(random({1, 2, 4, 4}, seed)).sum() * scalar + empty.sum(),
            {table(torch::tensor({seed, 4})), (wide * seed).sin(), (wave * (seed + 1)).abs()}};
  }

  torch::nn::Conv2d convolution = register_module("convolution", torch::nn::Conv2d(2, 3, 2));
  torch::nn::Embedding table =
      register_module("table", torch::nn::Embedding(torch::nn::EmbeddingOptions(5, 3).sparse(true)));
  at::Tensor scalar = register_parameter("scalar", torch::ones({}));
  at::Tensor empty = register_parameter("empty", torch::ones({0, 2}));
  at::Tensor wide = register_parameter("wide", torch::ones({3}, at::kDouble));
  at::Tensor wave = register_parameter("wave", torch::ones({2}, at::kComplexFloat));
};

TEST(DataParallel, TakesParametersOfAnyDtypeShapeAndLayout) {
  on_ranks(2, [](const Group& world) {
    const auto backward = [](const std::tuple<at::Tensor, Tensors>& outputs) {
      at::Tensor loss = std::get<0>(outputs);
      for (const at::Tensor& output : std::get<1>(outputs)) loss = loss + loss_of(output);
      (loss / 2).backward();
    };
    Menagerie model;
    Menagerie reference;
    DataParallel ddp(model, world);
    backward(ddp(world.rank()));
    for (int rank = 0; rank < 2; ++rank) backward(reference.forward(rank));

    for (const auto& item : model.named_parameters()) {
      if (!item.value().requires_grad()) continue;
      const at::Tensor expected = reference.named_parameters()[item.key()].grad().to_dense() / 2;
      EXPECT_TRUE(item.value().grad().to_dense().allclose(expected, 1e-5, 1e-6)) << item.key();
      EXPECT_EQ(item.value().grad().is_sparse(), item.value().is_same(model.table->weight)) << item.key();
      EXPECT_EQ(item.value().grad().to_dense().strides(), item.value().strides()) << item.key();
    }
  });
}

TEST(DataParallel, LeavesAutogradGradAlone) {
  on_ranks(2, [](const Group& world) {
    MlpStack model(2);
    MlpStack reference(2);
    DataParallel ddp(model, world);
    const auto penalize_slope = [&](auto& forward) {
      const at::Tensor input = rows(world.rank(), 0).requires_grad_();
      const CommCounter counter;
      const at::Tensor slope =
          torch::autograd::grad({loss_of(forward(input))}, {input}, {}, true, /*create_graph=*/true)[0];
      EXPECT_EQ(counter.total().count, 0);
      loss_of(slope).backward();
    };
    penalize_slope(ddp);
    penalize_slope(reference);
    average_by_hand(*reference, world);
    expect_gradients(ddp.parameters(), parameters(*reference));
  });
}

TEST(DataParallel, ComputesInBfloat16AndReducesInFloat32) {
  on_ranks(2, [](const Group& world) {
    torch::nn::Sequential model = normalized_net();
    torch::nn::Sequential reference = normalized_net();
    DataParallel ddp(model, world, {.compute_dtype = at::kBFloat16});
    EXPECT_THAT([&] { model->forward(rows(0, 0)).sum().backward(); }, throws("compute_dtype", "ddp(input)"));
    model->zero_grad();

    const at::Tensor input = rows(world.rank(), 0, 16);
    const at::Tensor output = ddp(input);
    EXPECT_EQ(output.scalar_type(), at::kFloat);
    EXPECT_FALSE(at::autocast::is_autocast_enabled(at::kCPU));
    EXPECT_FALSE(close(output, reference->forward(input), 1e-4));
    loss_of(output).backward();

    at::autocast::set_autocast_enabled(at::kCPU, true);
    const at::Tensor expected = reference->forward(input);
    at::autocast::set_autocast_enabled(at::kCPU, false);
    at::autocast::clear_cache();
    ASSERT_EQ(expected.scalar_type(), at::kBFloat16);
    loss_of(expected.to(at::kFloat)).backward();
    average_by_hand(*reference, world);
    expect_gradients(ddp.parameters(), parameters(*reference), 1e-6);
  });
}

TEST(DataParallel, MakesAGradientInItsBucketUnlessTheProgramStillHoldsTheLastOne) {
  on_ranks(2, [](const Group& world) {
    torch::nn::Linear model(torch::nn::LinearOptions(5, 7).bias(false));
    DataParallel ddp(model, world);
    const at::Tensor& weight = model->weight;
    const at::Tensor input = random({3, 5}, world.rank());
    const at::Tensor expected = (random({3, 5}, 0) + random({3, 5}, 1)).sum(0).div(2).expand({7, 5});
    ops::linear(input, weight).sum().backward();
    const void* const bucket = weight.grad().const_data_ptr();

    model->zero_grad();
    const at::Tensor leaf = input.clone().requires_grad_();
    const void* before_the_reduction = nullptr;
    // This use comes last in backward, and so the weight's gradient is not complete when the hook runs.
    const at::Tensor nothing = (weight * 0).sum();
    const at::Tensor hidden = leaf * 1;
    hidden.register_hook(
        [&](const at::Tensor& /*gradient*/) { before_the_reduction = weight.grad().const_data_ptr(); });
    (ops::linear(hidden, weight).sum() + nothing).backward();
    EXPECT_EQ(before_the_reduction, bucket);
    EXPECT_TRUE(close(weight.grad(), expected));

    const at::Tensor held = weight.grad();
    model->zero_grad();
    const at::Tensor penalty = (weight * held).sum();
    (ops::linear(3 * input, weight).sum() + penalty).backward();
    EXPECT_TRUE(close(weight.grad(), 4 * expected));
  });
}

TEST(DataParallel, RefusesModelsThatDifferByName) {
  on_ranks(3, [](const Group& world) {
    const auto wrap_after = [&](const std::function<void(MlpImpl&)>& change) {
      MlpStack model(2);
      if (world.rank() == 2) change(*model->layers[1]->as<Mlp>());
      return [model, world] { const DataParallel ddp(model, world); };
    };
    EXPECT_THAT(wrap_after([](MlpImpl& mlp) { mlp.up->bias.set_data(torch::ones(7)); }),
                throws("rank 2", "'layers.1.up.bias'", "[7]", "[13]"));
    EXPECT_THAT(wrap_after([](MlpImpl& mlp) { mlp.down->to(at::kDouble); }),
                throws("'layers.1.down.weight'", "Double"));
    EXPECT_THAT(wrap_after([](MlpImpl& mlp) { mlp.up->weight.set_data(torch::ones({10, 13}).t()); }),
                throws("'layers.1.up.weight'", "strides"));
    EXPECT_THAT(wrap_after([](MlpImpl& mlp) { mlp.norm->bias.set_requires_grad(false); }),
                throws("frozen parameter 'layers.1.norm.bias'"));
    EXPECT_THAT(wrap_after([](MlpImpl& mlp) { mlp.register_buffer("extra", torch::ones(1)); }),
                throws("buffer 'layers.1.extra'"));
  });
}

TEST(DataParallel, RefusesMisuse) {
  MlpStack model(1);
  const Group alone;
  EXPECT_THAT([&] { return DataParallel(model, alone, {.bucket_bytes = 0}); }, throws("bucket_bytes is 0"));
  EXPECT_THAT([&] { return DataParallel(model, alone, {.compute_dtype = at::kInt}); }, throws("compute_dtype is Int"));
  EXPECT_THAT([&] { return DataParallel(std::shared_ptr<MlpStackImpl>(), alone); }, throws("null module"));

  DataParallel ddp(model, alone);
  EXPECT_THAT([&] { return DataParallel(model, alone); }, throws("'layers.0.norm.weight'", "already"));
  EXPECT_THAT([&] { ddp.set_weight(-1); }, throws("set_weight", "-1"));
  EXPECT_THAT([&] { ddp.add_buffer_hook(nullptr); }, throws("empty function"));
  EXPECT_THAT([&] { ddp.join([&] { ddp.join([] {}); }); }, throws("inside the loop of a join"));
  EXPECT_THAT([&] { loss_of(ddp(rows(0, 0))).backward({}, true, /*create_graph=*/true); }, throws("create_graph"));
}

TEST(DataParallel, GoesOnAfterABackwardThatThrewAndEndsWithTheWrapper) {
  on_ranks(2, [](const Group& world) {
    Branching model(2);
    Branching reference(2);
    {
      DataParallel ddp(model, world, {.bucket_bytes = kMlpBytes});
      const at::Tensor hidden = ddp(rows(world.rank(), 0), std::vector{0});
      hidden.register_hook([](const at::Tensor& /*gradient*/) { throw Error("bad batch"); });
      EXPECT_THAT([&] { loss_of(ddp(hidden, std::vector{1})).backward(); }, throws<Error>("bad batch"));

      model.zero_grad();
      loss_of(model.forward(rows(world.rank(), 1), {0, 1})).backward();
      loss_of(reference.forward(rows(world.rank(), 1), {0, 1})).backward();
      average_by_hand(reference, world);
      expect_gradients(parameters(model), parameters(reference));
    }
    const CommCounter counter;
    for (Branching* plain : {&model, &reference}) loss_of(plain->forward(rows(world.rank(), 2), {0, 1})).backward();
    EXPECT_EQ(counter.total().count, 0);
    expect_gradients(parameters(model), parameters(reference));
  });
}

TEST(DataParallel, WorksWithOperatorsThatAddToTheGradientInPlace) {
  const auto make = [] {
    auto model = std::make_shared<AnyForward>();
    model->register_parameter("table", random({24, 16}, 1));
    model->register_parameter("weight", random({16, 16}, 2) / 4);
    model->register_parameter("norm", random({16}, 3));
    return model;
  };
  // Both matrices are used twice.
  const auto backward = [](const AnyForward& model, int seed) {
    const Tensors weights = model.parameters();
    const at::Tensor tokens = (torch::arange(8) * (seed + 3) % 24).view({2, 4});
    at::Tensor x = ops::embedding(tokens, weights[0]);
    for (int i = 0; i < 2; ++i) x = ops::linear(ops::rms_norm(x, weights[2], 1e-5), weights[1], {}, x);
    ops::cross_entropy(ops::linear(x, weights[0]), tokens.flip(1)).backward();
  };
  on_ranks(2, [&](const Group& world) {
    const auto model = make();
    const auto reference = make();
    DataParallel ddp(model, world, {.bucket_bytes = 1});
    for (int step = 0; step < 3; ++step) {
      model->zero_grad(/*set_to_none=*/step != 1);
      reference->zero_grad();
      for (int microbatch = 0; microbatch < 3; ++microbatch) {
        const int seed = (6 * step) + (2 * microbatch) + world.rank();
        const CommCounter counter;
        const auto scope = ddp.no_sync(microbatch == 0);
        backward(*model, seed);
        EXPECT_EQ(all_reduces(counter), microbatch == 0 ? 0 : 4);
        const ops::PlainScope plain;
        backward(*reference, seed);
      }
      average_by_hand(*reference, world);
      expect_gradients(ddp.parameters(), parameters(*reference));
    }
  });
}

TEST(DataParallel, ReducesTheLayersOfAPipelineOnceAStep) {
  on_ranks(4, [](const Group& world) {
    const Mesh mesh(world, {{"pp", 2}, {"dp", 2}});
    const int replica = mesh["dp"].rank();
    for (const char* schedule : {"Interleaved1F1B", "ZBVZeroBubble"}) {
      MlpStack model(4, /*seed=*/replica);
      MlpStack reference(4);
      Stages stages;
      for (const Layer& layer : model->as_layers()) stages.push_back({layer});
      Pipeline pipeline(stages, schedule, 4, mesh["pp"],
                        [](const Tensors& outputs, const Tensors& /*targets*/) { return loss_of(outputs[0]); });
      DataParallel ddp(pipeline.layers(), mesh["dp"], {.bucket_bytes = kMlpBytes});
      int hook_calls = 0;
      ddp.add_buffer_hook([&](const NamedTensors& /*buffers*/) { return std::vector{Future([&] { ++hook_calls; })}; });

      for (int step = 0; step < 2; ++step) {
        const CommCounter counter;
        pipeline.step({.inputs = {rows(replica, step, 8)}});
        pipeline.evaluate({.inputs = {rows(replica, step, 8)}});
        EXPECT_EQ(counter.count("dp", Operation::AllReduce), 3);
        loss_of(reference(torch::cat({rows(0, step, 8), rows(1, step, 8)}))).backward();
        expect_gradients(ddp.parameters(), parameters(*reference), mesh["pp"]);
      }
      EXPECT_EQ(hook_calls, 4);
      EXPECT_THAT([&] { ddp.join([&] { pipeline.step({.inputs = {rows(0, 0)}}); }); }, throws("join cannot run"));
    }
  });
}

}  // namespace
}  // namespace braid::test
