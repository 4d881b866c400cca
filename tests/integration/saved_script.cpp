// Prints the logits that a saved, scripted MaskHead gives for one box on two ramps.

#include <torch/script.h>

#include <iostream>
#include <vector>

int main(int, char** argv) {
  const std::vector<at::Tensor> features = {at::linspace(0, 1, 128).view({1, 2, 8, 8}),
                                            at::linspace(0, 1, 32).view({1, 2, 4, 4})};
  const std::vector<at::Tensor> boxes = {at::tensor({2.f, 3.f, 20.f, 30.f}).view({1, 4})};
  torch::jit::Module head = torch::jit::load(argv[1]);
  for (const at::Tensor& logit : head.forward({features, boxes}).toTensor().flatten().unbind()) {
    std::cout << logit.item<float>() << '\n';
  }
}
