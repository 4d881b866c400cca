// Runs the package that `python -m examples.shapes` saves on one image, without Python.

#include <ATen/ATen.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <cstdlib>
#include <fstream>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

// Reads a binary PPM without header comments, as uint8 [3, H, W].
at::Tensor read_ppm(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string magic;
  int64_t width = 0, height = 0, max_value = 0;
  file >> magic >> width >> height >> max_value;
  if (magic != "P6" || width <= 0 || height <= 0 || max_value != 255) {
    throw std::runtime_error("cannot read " + path + " as an 8-bit binary PPM (P6) image");
  }
  file.ignore();  // the one whitespace character that ends the header
  const at::Tensor pixels = at::empty({height, width, 3}, at::kByte);
  if (!file.read(static_cast<char*>(pixels.data_ptr()), pixels.numel())) {
    throw std::runtime_error(path + " ends before its last pixel");
  }
  return pixels.permute({2, 0, 1});
}

// A package returns the tensors of the model's result as a flat list, in their order there.
void print_detections(const std::vector<at::Tensor>& outputs) {
  const at::Tensor& boxes = outputs.at(0);
  const at::Tensor& scores = outputs.at(1);
  const at::Tensor& labels = outputs.at(2);
  const at::Tensor& masks = outputs.at(3);
  std::cout << "label score x1 y1 x2 y2 mask_pixels\n";
  for (int64_t k = 0; k < labels.size(0); ++k) {
    std::cout << labels[k].item<int64_t>() << ' ' << scores[k].item<float>();
    for (const at::Tensor& coordinate : boxes[k].unbind()) {
      std::cout << ' ' << coordinate.item<float>();
    }
    std::cout << ' ' << masks[k].sum().item<int64_t>() << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: detect MODEL.pt2 IMAGE.ppm\n";
    return 2;
  }
  // Without this, a package trusts that its inputs have the sizes and strides it was compiled for.
  setenv("AOTI_RUNTIME_CHECK_INPUTS", "1", /*overwrite=*/1);
  try {
    const c10::InferenceMode inference;
    const at::Tensor batch = read_ppm(argv[2]).unsqueeze(0).contiguous();
    torch::inductor::AOTIModelPackageLoader model(argv[1]);
    print_detections(model.run({batch}));
  } catch (const c10::Error& error) {
    std::cerr << "detect: " << error.what_without_backtrace() << '\n';
    return 1;
  } catch (const std::exception& error) {
    std::cerr << "detect: " << error.what() << '\n';
    return 1;
  }
}
