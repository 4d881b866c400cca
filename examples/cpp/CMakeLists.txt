cmake_minimum_required(VERSION 3.18)
project(detect CXX)

set(TORCH_ROOT "" CACHE PATH "The torch package's directory, or an unpacked libtorch")
set(TORCHROI_LIBRARY "" CACHE FILEPATH "What torchroi.library_path() returns")
if(NOT EXISTS "${TORCH_ROOT}/lib/libtorch.so" OR NOT EXISTS "${TORCHROI_LIBRARY}")
  message(FATAL_ERROR "Pass -DTORCH_ROOT=<torch's directory> and "
                      "-DTORCHROI_LIBRARY=<what torchroi.library_path() returns>")
endif()

# find_package(Torch) would demand a whole CUDA toolkit from anyone with PyTorch's default wheel.
add_executable(detect detect.cpp)
target_compile_features(detect PRIVATE cxx_std_20)
target_include_directories(detect SYSTEM PRIVATE "${TORCH_ROOT}/include")
target_link_directories(detect PRIVATE "${TORCH_ROOT}/lib")
target_link_libraries(detect PRIVATE torch torch_cpu c10)
# torchroi registers its ops as it loads. The program names none of its symbols, so without
# --no-as-needed the linker would leave it out.
target_link_options(detect PRIVATE LINKER:--no-as-needed "${TORCHROI_LIBRARY}")
# Lets torchroi's own dependencies, such as libc10_cuda, use this program's search path.
target_link_options(detect PRIVATE LINKER:--disable-new-dtags)
