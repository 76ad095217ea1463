// Synchronised batch norm against one process that has the whole batch, on stock modules.

#include <braid/braid.h>

#include "tests/helpers/errors.h"
#include "tests/helpers/parity.h"
#include "tests/helpers/ranks.h"
#include "tests/helpers/temp_folder.h"

#include <numeric>
#include <random>

namespace braid::test {
namespace {

/// Has each kind of stock batch norm. It maps [batch, 3, 4, 5] to [batch, 2].
struct NormedNetImpl : torch::nn::Cloneable<NormedNetImpl> {
  explicit NormedNetImpl(bool all_keep_statistics = false) : all_keep_statistics(all_keep_statistics) {
    NormedNetImpl::reset();
    randomize(*this, 0);
  }

  void reset() override {
    namespace nn = torch::nn;
    const auto bare = nn::BatchNormOptions(6).affine(false).track_running_stats(all_keep_statistics);
    image = register_module(
        "image", nn::Sequential(nn::Conv2d(nn::Conv2dOptions(3, 6, 1).bias(false)), nn::BatchNorm2d(6), nn::Tanh()));
    volume = register_module("volume", nn::Sequential(nn::Conv2d(nn::Conv2dOptions(6, 6, 3).padding(1).bias(false)),
                                                      nn::Unflatten(3, std::vector<int64_t>{5, 1}),
                                                      nn::BatchNorm3d(bare), nn::Tanh(), nn::Flatten()));
    row = register_module("row", nn::Sequential(nn::Linear(nn::LinearOptions(120, 7).bias(false)),
                                                nn::BatchNorm1d(nn::BatchNormOptions(7).momentum(std::nullopt)),
                                                nn::Tanh(), nn::Linear(7, 2)));
  }

  at::Tensor forward(const at::Tensor& x) { return row->forward(volume->forward(image->forward(x))); }

  Layers as_layers() {
    Layers layers;
    for (const auto& [name, part] : {std::pair("image", image), {"volume", volume}, {"row", row}}) {
      layers.emplace_back(name, Layer::Body(part.ptr(), [part = part](const Tensors& x) mutable {
                            return Tensors{part->forward(x[0])};
                          }));
    }
    return layers;
  }

  bool all_keep_statistics;
  torch::nn::Sequential image, volume, row;
};
TORCH_MODULE(NormedNet);

at::Tensor pictures(int64_t count, uint64_t seed) { return random({count, 3, 4, 5}, seed) + 1; }
at::Tensor wavy_loss(const at::Tensor& output) { return output.sin().mean(); }
at::Tensor share_of(const at::Tensor& whole, const Group& group) { return whole.chunk(group.size())[group.rank()]; }

void expect_buffers(const NormedNet& actual, const NormedNet& expected, double tolerance = 1e-5) {
  for (const auto& buffer : expected->named_buffers())
    EXPECT_TRUE(close(actual->named_buffers()[buffer.key()], buffer.value(), tolerance)) << buffer.key();
}

TEST(SyncBatchNorm, IsOneProcessForAnyBatchSizes) {
  for (const Backend backend : {Backend::Shm, Backend::Gloo}) {
    const auto body = [](const Group& world) {
      NormedNet net;
      NormedNet plain;
      for (NormedNet each : {net, plain}) each->to(at::kDouble);
      sync_batch_norm(net, world);
      DataParallel model(net, world, {.broadcast_buffers = false});
      std::mt19937 generator(1);  // NOLINT(bugprone-random-generator-seed)
      for (int step = 0; step < 8; ++step) {
        std::vector<int64_t> sizes(world.size());
        for (int64_t& size : sizes) size = std::uniform_int_distribution(3, 9)(generator);
        if (step % 2 == 1) sizes[step % sizes.size()] = 0;
        const at::Tensor whole =
            pictures(std::reduce(sizes.begin(), sizes.end()), step)
                .to(at::kDouble)
                .contiguous(step < 4 ? at::MemoryFormat::Contiguous : at::MemoryFormat::ChannelsLast);
        const at::Tensor expected = plain(whole);
        wavy_loss(expected).backward();

        model.set_weight(static_cast<double>(sizes[world.rank()]));
        const at::Tensor output =
            step % 3 == 0 ? net(whole.split(sizes)[world.rank()]) : model(whole.split(sizes)[world.rank()]);
        wavy_loss(output).backward();
        EXPECT_TRUE(close(output, expected.split(sizes)[world.rank()]));
        expect_gradients(model.parameters(), parameters(*plain), 1e-10);
        expect_buffers(net, plain, 1e-10);
        for (const NormedNet& each : {net, plain}) descend(parameters(*each));
      }
    };
    on_ranks(3, body, backend);
  }
}

TEST(SyncBatchNorm, KeepsTheVarianceOfValuesFarFromZero) {
  on_ranks(2, [](const Group& world) {
    torch::nn::BatchNorm1d norm(torch::nn::BatchNormOptions(3).momentum(1));
    sync_batch_norm(norm, world);
    const at::Tensor whole = random({64, 3}, 0) + 1000;
    norm(share_of(whole, world));
    EXPECT_TRUE(close(norm->running_var, whole.to(at::kDouble).var(0).to(at::kFloat), 1e-4));
  });
}

TEST(SyncBatchNorm, HasSecondDerivatives) {
  const auto penalty = [](NormedNet& net, const at::Tensor& samples) {
    const at::Tensor x = samples.to(at::kDouble).requires_grad_();
    const at::Tensor slope = torch::autograd::grad({net(x).sin().sum()}, {x}, {}, true, true)[0];
    return (slope.flatten(1).norm(2, 1) - 1).square().mean();
  };
  on_ranks(2, [&](const Group& world) {
    NormedNet net;
    NormedNet plain;
    sync_batch_norm(net, world);
    for (NormedNet each : {net, plain}) each->to(at::kDouble);
    DataParallel model(net, world);
    const at::Tensor own = pictures(8, 0).split({3, 5})[world.rank()];
    model.set_weight(static_cast<double>(own.size(0)));
    penalty(net, own).backward();
    penalty(plain, pictures(8, 0)).backward();
    expect_gradients(model.parameters(), parameters(*plain), 1e-10);
  });
}

TEST(SyncBatchNorm, PassesWeightedGradientsOnToAnotherModel) {
  const auto train_generator = [](bool weighs_critic, const Group& world) {
    const auto make = [] {
      const torch::nn::Conv2d conv(torch::nn::Conv2dOptions(3, 3, 1).bias(false));
      randomize(*conv, 0);
      return conv;
    };
    torch::nn::Conv2d generator = make();
    torch::nn::Conv2d plain = make();
    NormedNet critic;
    sync_batch_norm(critic, world);
    DataParallel generators(generator, world);
    DataParallel critics(critic, world);
    for (const at::Tensor& parameter : critic->parameters()) parameter.requires_grad_(false);
    for (const int64_t first : {3, 4}) {
      const at::Tensor own = pictures(9, 0).split({first, 9 - first})[world.rank()];
      generators.set_weight(static_cast<double>(own.size(0)));
      if (weighs_critic) critics.set_weight(static_cast<double>(own.size(0)));
      wavy_loss(critic(generator(own))).backward();
      wavy_loss(NormedNet()(plain(pictures(9, 0)))).backward();
      expect_gradients(generators.parameters(), parameters(*plain));
      generator->zero_grad();
      plain->zero_grad();
    }
  };
  on_ranks(2, std::bind_front(train_generator, true));
  EXPECT_THAT([&] { on_ranks(2, std::bind_front(train_generator, false)); }, throws("'image.1'", "same set_weight"));
}

TEST(SyncBatchNorm, WorksUnderFsdpWithRecomputation) {
  on_ranks(4, [](const Group& world) {
    const Mesh mesh(world, {{"replicate", 2}, {"shard", 2}});
    NormedNet net;
    NormedNet plain;
    const Layers layers = net->as_layers();
    sync_batch_norm(layers, world);
    recompute(layers);
    fully_shard(layers, {mesh["replicate"], mesh["shard"]}, {.overlap = true});
    for (int step = 0; step < 2; ++step) {
      wavy_loss(forward(layers, {share_of(pictures(12, step), world)})[0]).backward();
      wavy_loss(plain(pictures(12, step))).backward();
      expect_gradients(parameters(layers), parameters(*plain));
      expect_buffers(net, plain);
      descend(parameters(layers));
      descend(parameters(*plain));
    }
  });
}

TEST(SyncBatchNorm, JoinsTheReplicasMicrobatchesInAPipeline) {
  for (const bool traced : {false, true}) {
    on_ranks(4, [&](const Group& world) {
      const Mesh mesh(world, {{"pp", 2}, {"dp", 2}});
      NormedNet net(/*all_keep_statistics=*/true);
      NormedNet plain(/*all_keep_statistics=*/true);
      for (NormedNet each : {net, plain}) each->row->ptr(1)->as<torch::nn::BatchNorm1d>()->options.momentum(0.1);
      sync_batch_norm(net, mesh["dp"]);
      Pipeline pipeline(traced ? trace(net, {pictures(3, 0)}, {"volume"}) : split(net->as_layers(), {"volume"}),
                        "ZB-H1", 2, mesh["pp"],
                        [](const Tensors& outputs, const Tensors&) { return wavy_loss(outputs[0]); });
      const DataParallel replicas(pipeline.layers(), mesh["dp"]);
      std::vector<Batch> microbatches;
      for (int index = 0; index < 2; ++index) {
        microbatches.push_back({{share_of(pictures(6, index), mesh["dp"])}, {}});
        (wavy_loss(plain(pictures(6, index))) / 2).backward();
      }
      pipeline.step_microbatches(microbatches);
      expect_gradients(pipeline.parameters(), parameters(*plain), mesh["pp"]);
      const NormedNet gathered(/*all_keep_statistics=*/true);
      gather_model(pipeline.layers(), gathered, world);
      expect_buffers(gathered, plain);
    });
  }
}

TEST(SyncBatchNorm, NormalisesBfloat16InFloat32) {
  on_ranks(2, [](const Group& world) {
    torch::nn::BatchNorm2d norm(3);
    torch::nn::BatchNorm2d plain(3);
    sync_batch_norm(norm, world);
    const DataParallel model(norm, world);
    const at::Tensor whole = pictures(8, 0).to(at::kBFloat16).to(at::kFloat).requires_grad_();
    const at::Tensor own = share_of(whole, world).detach().to(at::kBFloat16).requires_grad_();
    const at::Tensor output = norm(own);
    EXPECT_EQ(output.scalar_type(), at::kBFloat16);
    wavy_loss(output.to(at::kFloat)).backward();
    wavy_loss(plain(whole)).backward();
    EXPECT_TRUE(close(norm->running_var, plain->running_var));
    EXPECT_TRUE(close(own.grad().to(at::kFloat) / 2, share_of(whole.grad(), world), 0.03));
    expect_gradients(model.parameters(), parameters(*plain), 0.03);
  });
}

TEST(SyncBatchNorm, LeavesEvaluationClonesAndSavingToOneRank) {
  const TempFolder folder;
  on_ranks(2, [&](const Group& world) {
    NormedNet net;
    NormedNet plain;
    sync_batch_norm(net, world);
    if (world.rank() == 0) {
      const auto clone = std::dynamic_pointer_cast<NormedNetImpl>(net->clone());
      EXPECT_TRUE(close(clone->forward(pictures(4, 0)), NormedNet()(pictures(4, 0))));
      for (NormedNet each : {net, plain}) each->eval();
      EXPECT_TRUE(close(net(pictures(4, 0)), plain(pictures(4, 0))));
      for (NormedNet each : {net, plain}) each->train();
      torch::save(net, folder / "net.pt");
    }
    world.barrier().wait();
    torch::load(net, folder / "net.pt");
    Checkpoints checkpoints(folder / "checkpoints", world);
    checkpoints.save(State().add(*net), 1);
    checkpoints.wait();
    checkpoints.resume(State().add(*net));
    EXPECT_TRUE(close(net(share_of(pictures(6, 1), world)), share_of(plain(pictures(6, 1)), world)));
  });
}

TEST(SyncBatchNorm, RefusesWhatWouldBeWrong) {
  const auto with_ddp = [](const std::function<void(DataParallel<NormedNetImpl>&, const Group&)>& misuse) {
    return [=] {
      on_ranks(2, [&](const Group& world) {
        const NormedNet net;
        sync_batch_norm(net, world);
        DataParallel model(net, world);
        misuse(model, world);
      });
    };
  };
  const at::Tensor x = pictures(4, 0);
  EXPECT_THAT(with_ddp([&](auto& model, const Group&) { model.join([&] { model(x); }); }), throws("join", "'image.1'"));
  EXPECT_THAT(with_ddp([&](auto& model, const Group& world) {
                model.set_weight(world.rank());
                wavy_loss(model(x)).backward();
              }),
              throws("rank 0 has a weight of 0", "empty batch"));
  EXPECT_THAT(with_ddp([&](auto& model, const Group&) {
                const auto accumulating = model.no_sync();
                wavy_loss(model(x)).backward();
                model.set_weight(4);
              }),
              throws("before the first backward"));
  EXPECT_THAT(with_ddp([&](auto& model, const Group& world) { sync_batch_norm(*model.operator->(), world); }),
              throws("before you wrap it"));
  EXPECT_THAT(with_ddp([&](auto& model, const Group&) {
                model->image->ptr(1)->template as<torch::nn::BatchNorm2d>()->forward(x);
              }),
              throws("'image.1'", "[batch, 6, ...]", "[4, 3, 4, 5]"));
  EXPECT_THAT(with_ddp([&](auto& model, const Group& world) {
                world.rank() == 0 ? model->image->forward(x) : model->volume->forward(x.repeat({1, 2, 1, 1}));
              }),
              throws<Error>("batch norm 'image.1'", "batch norm 'volume.2'"));
}

}  // namespace
}  // namespace braid::test
