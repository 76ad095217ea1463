#include "tests/data_parallel/ddp_fixture.h"

#include <numeric>

namespace braid::test {
namespace {

using Indices = std::vector<size_t>;

Indices one_epoch(DistributedSampler& sampler, size_t batch_size = 3) {
  sampler.reset();
  Indices all;
  while (const auto batch = sampler.next(batch_size)) all.insert(all.end(), batch->begin(), batch->end());
  return all;
}

TEST(DistributedSampler, DealsOneProcessOrderToTheRanksInTurn) {
  on_ranks(3, [](const Group& world) {
    for (size_t size = 0; size < 14; ++size) {
      for (const auto& [remainder, dealt] :
           {std::pair{Remainder::Pad, (size + 2) / 3 * 3}, {Remainder::Drop, size / 3 * 3}, {Remainder::Keep, size}}) {
        DistributedSampler whole(size, Group(), {.seed = size});
        DistributedSampler part(size, world, {.seed = size, .remainder = remainder});
        for (int epoch = 0; epoch < 3; ++epoch) {
          const Indices order = one_epoch(whole);
          Indices expected;
          for (size_t i = world.rank(); i < dealt; i += 3) expected.push_back(order[i % size]);
          EXPECT_EQ(one_epoch(part, epoch + 1), expected);
        }
      }
    }
  });
}

TEST(DistributedSampler, ShufflesEachEpochAnewAndResumes) {
  Indices ascending(20);
  std::iota(ascending.begin(), ascending.end(), 0);
  DistributedSampler in_order(20, Group(), {.shuffle = false});
  EXPECT_EQ(one_epoch(in_order), ascending);

  DistributedSampler sampler(20, Group());
  DistributedSampler other_seed(20, Group(), {.seed = 1});
  DistributedSampler resumed(20, Group(), {.epoch = 1});
  const Indices first = one_epoch(sampler);
  const Indices second = one_epoch(sampler);
  EXPECT_THAT(first, ::testing::UnorderedElementsAreArray(ascending));
  EXPECT_NE(first, second);
  EXPECT_NE(first, one_epoch(other_seed));
  EXPECT_EQ(second, one_epoch(resumed));

  sampler.reset();
  sampler.next(7);
  std::stringstream file;
  torch::save(sampler, file);
  torch::load(resumed, file);
  EXPECT_EQ(resumed.next(20), sampler.next(20));

  sampler.reset(5);
  EXPECT_THAT(one_epoch(sampler), ::testing::UnorderedElementsAre(0, 1, 2, 3, 4));
  EXPECT_THAT([&] { sampler.next(0); }, throws("batch of 0"));
}

TEST(Join, TrainsAsOneProcessOnADatasetThatTheRanksDoNotDivide) {
  const auto train = [](const Group& group, size_t batch_size, MlpStack& model, DataParallel<MlpStackImpl>* ddp) {
    namespace data = torch::data;
    const auto loader = data::make_data_loader(
        data::datasets::TensorDataset(rows(0, 0, 14)).map(data::transforms::Stack<data::TensorExample>()),
        DistributedSampler(14, group, {.remainder = Remainder::Keep}), batch_size);
    torch::optim::AdamW optimizer(model->parameters(), torch::optim::AdamWOptions(0.01).eps(1e-4));
    const auto epoch = [&] {
      for (const auto& batch : *loader) {
        optimizer.zero_grad();
        if (ddp != nullptr) ddp->set_weight(batch.data.size(0));
        loss_of(model(batch.data)).backward();
        optimizer.step();
      }
    };
    for (int i = 0; i < 3; ++i) ddp == nullptr ? epoch() : ddp->join(epoch, [&] { optimizer.step(); });
  };
  MlpStack reference(2);
  train(Group(), 12, reference, nullptr);
  const Parameters expected = parameters(*reference);
  // Only two of the ranks have a sample for the second batch.
  for (const int ranks : {3, 4}) {
    on_ranks(ranks, [&](const Group& world) {
      MlpStack model(2);
      DataParallel ddp(model, world, {.bucket_bytes = kMlpBytes});
      train(world, 12 / ranks, model, &ddp);
      expect_values(ddp.parameters(), expected);
      for (const at::Tensor& parameter : model->parameters()) EXPECT_TRUE(same_on_all_ranks(parameter, world));
    });
  }
}

TEST(Join, AveragesOverTheRanksThatAreLeftAndTakesTheirBuffers) {
  on_ranks(3, [](const Group& world) {
    torch::nn::Sequential model = normalized_net();
    DataParallel ddp(model, world);
    // Rank 0 has no data, rank 1 one batch, and rank 2 two.
    const auto loop = [&] {
      for (int step = 0; step < world.rank(); ++step) {
        loss_of(model->forward(rows(world.rank(), step))).backward();
        descend(ddp.parameters());
      }
    };
    ddp.join(loop, [&] { descend(ddp.parameters()); });

    torch::nn::Sequential reference = normalized_net();
    (loss_of(reference->forward(rows(2, 0))) / 2).backward();
    running_mean(reference).zero_();
    (loss_of(reference->forward(rows(1, 0))) / 2).backward();
    descend(parameters(*reference));
    loss_of(reference->forward(rows(2, 1))).backward();
    descend(parameters(*reference));
    expect_values(ddp.parameters(), parameters(*reference));
    EXPECT_TRUE(close(running_mean(model), running_mean(reference)));
  });
}

TEST(Join, CountsWhatAFinishedRankHadAccumulated) {
  on_ranks(2, [](const Group& world) {
    MlpStack model(1);
    DataParallel ddp(model, world);
    const auto loop = [&] {
      for (int microbatch = 0; microbatch <= world.rank(); ++microbatch) {
        const auto scope = ddp.no_sync(microbatch == 0);
        loss_of(model(rows(world.rank(), microbatch))).backward();
      }
    };
    ddp.join(loop, [] {});

    MlpStack reference(1);
    for (const at::Tensor& input : {rows(0, 0), rows(1, 0), rows(1, 1)}) (loss_of(reference(input)) / 2).backward();
    expect_gradients(ddp.parameters(), parameters(*reference));
  });
}

TEST(Join, RunsTheHooksOfFinishedRanksInTrainingAndValidation) {
  on_ranks(3, [](const Group& world) {
    torch::nn::Sequential model = normalized_net();
    DataParallel ddp(model, world, {.gradient_hook = power_sgd_hook({.start_step = 0})});
    int settled = 0;
    // A continuation that communicates needs every rank to wait for it at the same point.
    ddp.add_buffer_hook([&](const NamedTensors& buffers) {
      return std::vector{Future([&, buffers] {
        mean_of_statistics(world)(buffers).front().wait();
        ++settled;
      })};
    });
    const auto train = [&] {
      for (int batch = 0; batch < 2 * world.rank(); ++batch) {
        const bool local = batch + 1 < 2 * world.rank() && batch != 2;
        const auto scope = ddp.no_sync(local);
        loss_of(ddp(rows(world.rank(), batch))).backward();
        if (!local) descend(ddp.parameters());
      }
    };
    ddp.join(train, [&] { descend(ddp.parameters()); });
    EXPECT_EQ(settled, 4);

    model->eval();
    ddp.join([&] {
      for (int batch = 0; batch < 3 - world.rank(); ++batch) ddp(rows(world.rank(), batch));
    });
    EXPECT_EQ(settled, 4 + 3);
    EXPECT_TRUE(same_on_all_ranks(running_mean(model), world));
    for (const at::Tensor& parameter : model->parameters()) EXPECT_TRUE(same_on_all_ranks(parameter, world));
  });
}

TEST(Join, RefusesToLetAFinishedRankFallBehind) {
  on_ranks(
      2,
      [](const Group& world) {
        MlpStack model(1);
        DataParallel ddp(model, world);
        const auto join = [&] {
          ddp.join([&] {
            if (world.rank() == 0) loss_of(model(rows(0, 0))).backward();
          });
        };
        if (world.rank() == 1) {
          EXPECT_THAT(join, throws("rank 1", "steps the optimiser"));
        } else {
          EXPECT_THROW(join(), Error);
        }
      },
      Backend::Shm, std::chrono::seconds(3));
}

}  // namespace
}  // namespace braid::test
