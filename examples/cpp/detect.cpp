// Runs the model that `python -m examples.shapes` saves on one image, without Python.

#include <torch/script.h>

#include <fstream>
#include <iostream>
#include <stdexcept>
#include <string>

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

void print_detections(const c10::impl::GenericDict& found) {
  const at::Tensor labels = found.at("labels").toTensor();
  const at::Tensor scores = found.at("scores").toTensor();
  const at::Tensor boxes = found.at("boxes").toTensor();
  const at::Tensor masks = found.at("masks").toTensor();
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
    std::cerr << "usage: detect MODEL.pt IMAGE.ppm\n";
    return 2;
  }
  try {
    const c10::InferenceMode inference;
    const at::Tensor batch = read_ppm(argv[2]).unsqueeze(0);
    torch::jit::Module model = torch::jit::load(argv[1]);
    print_detections(model.forward({batch}).toList().get(0).toGenericDict());
  } catch (const c10::Error& error) {
    std::cerr << "detect: " << error.what_without_backtrace() << '\n';
    return 1;
  } catch (const std::exception& error) {
    std::cerr << "detect: " << error.what() << '\n';
    return 1;
  }
}
