#pragma once

namespace braid::detail {

/// Loads the builtins of the NVRTC that LibTorch uses, as `import torch` does. PyPI's NVRTC opens that library by its
/// name alone, and so finds it only if it is loaded already. Does nothing for any other LibTorch.
void load_nvrtc_builtins();

}  // namespace braid::detail
