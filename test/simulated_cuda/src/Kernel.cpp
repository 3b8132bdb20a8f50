// Modules and launches. A launch keeps its parameters, and most do no more.
#include "Kernel.h"

#include "Compute.h"
#include "Stream.h"

#include <cstring>
#include <fstream>
#include <iterator>

using namespace simulated_cuda;

namespace {

// `extra` lists keys and values, one of which is a buffer of all parameters.
const std::byte* packedParameters(void** extra) {
  for (; extra != nullptr && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) {
      return static_cast<const std::byte*>(extra[1]);
    }
  }
  throw Failure{CUDA_ERROR_INVALID_VALUE};
}

// The kernel of torch.cuda._sleep is the only one that takes time.
double millisecondsOf(const CUfunc_st& function, const KernelLaunch& launch) {
  int64_t cycles = 0;
  if (function.name.find("spin_kernel") != std::string::npos) {
    std::memcpy(&cycles, launch.pointers.at(0), sizeof(cycles));
  }
  return static_cast<double>(cycles) / kClockKilohertz;
}

void launch(const CUDA_KERNEL_NODE_PARAMS& request, CUstream stream) {
  const CUfunc_st& function = CUfunc_st::from(request.func);
  const size_t threads =
      size_t{request.blockDimX} * request.blockDimY * request.blockDimZ;
  require(
      threads > 0 && threads <= 1024 && request.gridDimX > 0 &&
          request.gridDimY > 0 && request.gridDimZ > 0,
      CUDA_ERROR_INVALID_VALUE);
  auto kept = std::make_shared<KernelLaunch>();
  for (const auto& [offset, size] : function.parameters) {
    const auto* bytes = request.kernelParams != nullptr
        ? static_cast<std::byte*>(request.kernelParams[kept->pointers.size()])
        : packedParameters(request.extra) + offset;
    kept->pointers.push_back(
        kept->parameters.emplace_back(bytes, bytes + size).data());
  }
  kept->description = request;
  kept->description.kernelParams = kept->pointers.data();
  kept->description.extra = nullptr;
  const double time = millisecondsOf(function, *kept);
  const bool counts = function.name.find("NonZeroOp") != std::string::npos;
  const auto effect = effectOf(function.name, *kept);
  const auto run =
      [time, counts, effect, name = function.name](CUstream_st& on) {
        noteKernelRun(name);
        if (effect) {
          effect();
        }
        on.end.time += time;
        on.owes_a_size = on.owes_a_size || counts;
      };
  submit(streamOf(stream), {CU_GRAPH_NODE_TYPE_KERNEL, run, kept});
}

} // namespace

CUresult cuGraphAddKernelNode(
    CUgraphNode* node,
    CUgraph graph,
    const CUgraphNode* after,
    size_t count,
    const CUDA_KERNEL_NODE_PARAMS* request) {
  return addToGraph(
      __func__, node, graph, {after, after + count}, [&](auto on) {
        launch(*request, on);
        return CUDA_SUCCESS;
      });
}

// No attribute of a launch is kept.
CUresult cuGraphKernelNodeCopyAttributes(CUgraphNode to, CUgraphNode from) {
  return call(__func__, [&] {
    CUgraphNode_st::from(to);
    CUgraphNode_st::from(from);
  });
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return call(__func__, [&] {
    const KernelLayouts layouts = readKernelLayouts(image);
    *module = new CUmod_st();
    for (const auto& [name, parameters] : layouts) {
      (*module)->functions.try_emplace(name, name, parameters);
    }
  });
}

CUresult cuModuleLoad(CUmodule* module, const char* path) {
  return call(__func__, [&] {
    std::ifstream file(path, std::ios::binary);
    require(file.good(), CUDA_ERROR_FILE_NOT_FOUND);
    const std::string image(std::istreambuf_iterator<char>(file), {});
    check(cuModuleLoadData(module, image.data()));
  });
}

CUresult cuModuleUnload(CUmodule module) {
  return call(__func__, [&] { delete &CUmod_st::from(module); });
}

CUresult cuModuleGetFunction(CUfunction* out, CUmodule in, const char* name) {
  return call(__func__, [&] {
    const auto found = CUmod_st::from(in).functions.find(name);
    require(found != in->functions.end(), CUDA_ERROR_NOT_FOUND);
    *out = &found->second;
  });
}

CUresult cuFuncGetName(const char** name, CUfunction function) {
  return call(
      __func__, [&] { *name = CUfunc_st::from(function).name.c_str(); });
}

CUresult cuFuncGetParamInfo(
    CUfunction function,
    size_t position,
    size_t* offset,
    size_t* size) {
  return call(__func__, [&] {
    const auto& parameters = CUfunc_st::from(function).parameters;
    require(position < parameters.size(), CUDA_ERROR_INVALID_VALUE);
    *offset = parameters[position].offset;
    setIfAsked(size, parameters[position].size);
  });
}

CUresult cuKernelGetName(const char** name, CUkernel kernel) {
  auto* function = reinterpret_cast<CUfunction>(kernel);
  return call(__func__, [&] { check(cuFuncGetName(name, function)); });
}

CUresult cuKernelGetParamInfo(
    CUkernel kernel,
    size_t position,
    size_t* offset,
    size_t* size) {
  auto* function = reinterpret_cast<CUfunction>(kernel);
  return call(__func__, [&] {
    check(cuFuncGetParamInfo(function, position, offset, size));
  });
}

// Every kernel is small enough for any launch.
CUresult cuFuncGetAttribute(int* out, CUfunction_attribute which, CUfunction) {
  return call(__func__, [&] {
    *out = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
        : which == CU_FUNC_ATTRIBUTE_NUM_REGS               ? 32
                                                            : 0;
  });
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute, int) {
  return call(__func__, [&] { CUfunc_st::from(function); });
}

CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache /*config*/) {
  return call(__func__, [&] { CUfunc_st::from(function); });
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(
    int* blocks,
    CUfunction /*function*/,
    int threads,
    size_t /*shared_bytes*/) {
  return call(
      __func__, [&] { *blocks = std::min(32, 2048 / std::max(threads, 1)); });
}

CUresult cuLaunchKernel(
    CUfunction function,
    unsigned grid_x,
    unsigned grid_y,
    unsigned grid_z,
    unsigned block_x,
    unsigned block_y,
    unsigned block_z,
    unsigned shared_bytes,
    CUstream stream,
    void** parameters,
    void** extra) {
  return call(__func__, [&] {
    launch(
        {function,
         grid_x,
         grid_y,
         grid_z,
         block_x,
         block_y,
         block_z,
         shared_bytes,
         parameters,
         extra},
        stream);
  });
}

CUresult cuLaunchKernelEx(
    const CUlaunchConfig* config,
    CUfunction function,
    void** parameters,
    void** extra) {
  return call(__func__, [&] {
    launch(
        {function,
         config->gridDimX,
         config->gridDimY,
         config->gridDimZ,
         config->blockDimX,
         config->blockDimY,
         config->blockDimZ,
         config->sharedMemBytes,
         parameters,
         extra},
        config->hStream);
  });
}

// A real descriptor is opaque, but for the address in its first word.
CUresult cuTensorMapEncodeTiled(
    CUtensorMap* descriptor,
    CUtensorMapDataType /*type*/,
    cuuint32_t /*rank*/,
    void* address,
    const cuuint64_t* /*sizes*/,
    const cuuint64_t* /*strides*/,
    const cuuint32_t* /*box*/,
    const cuuint32_t* /*element_strides*/,
    CUtensorMapInterleave /*interleave*/,
    CUtensorMapSwizzle /*swizzle*/,
    CUtensorMapL2promotion /*promotion*/,
    CUtensorMapFloatOOBfill /*fill*/) {
  return call(
      __func__, [&] { *descriptor = {{reinterpret_cast<uint64_t>(address)}}; });
}
