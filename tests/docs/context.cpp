// What the blocks of C++ in the manual take for granted.

#include <braid/braid.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/script.h>
#include <torch/torch.h>

namespace manual {

struct Examples : torch::data::Dataset<Examples> {
  torch::data::Example<> get(size_t index) override;
  std::optional<size_t> size() const override;
};

extern torch::nn::Linear net;
extern braid::Layers layers;
extern braid::Parameters parameters;
extern braid::Group world, group;
extern braid::Pipeline pipeline;
extern braid::Pipeline::Loss loss_fn;
extern braid::Batch batch;
extern at::Tensor tensor, x;
extern braid::Tensors outputs, output_gradients, stage_inputs;
extern at::Tensor inputs, targets;
extern torch::optim::AdamW optimizer;
extern Examples dataset;
extern size_t size, batch_size;
void train();
extern c10::intrusive_ptr<c10d::Store> store;
extern c10::intrusive_ptr<c10d::ProcessGroup> process_group;
extern int rank, ranks;
// NOLINTBEGIN(readability-identifier-naming)
extern int MPI_BYTE, MPI_COMM_WORLD;
int MPI_Bcast(void* data, int count, int type, int root, int communicator);
// NOLINTEND(readability-identifier-naming)

#include "blocks.inc"

}  // namespace manual
