"""usage: generate_entry_points.py OUT OLD_VERSION INCLUDE_FOLDER...

Writes into OUT what the simulated device takes from CUDA's headers:

- entry_points.cpp has a weak definition of every call, which fails and names itself. Those in src/ take their place.
- old_driver.map hides from the linker the calls that came after OLD_VERSION.
"""

import re
import sys
from collections import defaultdict
from pathlib import Path


# Each library starts with one of these, so that is where it is refused.
OTHER_LIBRARIES = {
    "cudnnCreate": "cuDNN",
    "cufftCreate": "cuFFT",
    "cusolverDnCreate": "cuSOLVER",
    "cusparseCreate": "cuSPARSE",
    "cusparseLtInit": "cuSPARSELt",
    "cuptiSubscribe": "CUPTI",
    "ncclGetUniqueId": "NCCL",
    "nvmlDeviceGetNvLinkRemoteDeviceType": "NVLink",
    "nvmlDeviceGetNvLinkRemotePciInfo_v2": "NVLink",
    "cuGetExportTable": "a CUDA runtime that is linked statically, as CuPy's is",
}


def driver_entry_points(typedefs: str) -> list[tuple[str, int, str]]:
    """The n-th signature that a name has had is the symbol NAME_vn."""
    versions = defaultdict(set)
    for name, version in re.findall(r"\*PFN_(\w+)_v(\d+)\)", typedefs):
        versions[name].add(int(version))
    return [
        (name, version, name if rank == 1 else f"{name}_v{rank}")
        for name in versions
        for rank, version in enumerate(sorted(versions[name]), 1)
    ]


def main(out: str, old_version: str, *folders: str) -> None:
    def header(name: str) -> str:
        return next(
            path for folder in folders if (path := Path(folder, name)).exists()
        ).read_text()

    driver = driver_entry_points(header("cudaTypedefs.h"))
    calls = {symbol for _, _, symbol in driver} | set(OTHER_LIBRARIES)
    calls.update(
        re.findall(r"cudaError_t CUDARTAPI (\w+)\(", header("cuda_runtime_api.h"))
    )
    calls.update(
        re.findall(
            r"cublasStatus_t CUBLASWINAPI\s+(\w+)\(",
            header("cublas_api.h") + header("cublasLt.h"),
        )
    )
    errors = re.findall(r"(CUDA_(?:SUCCESS|ERROR_\w+))\s+= (\d+)", header("cuda.h"))

    lines = [
        '#include "EntryPoints.h"',
        'extern "C" {',
        "int simulatedCudaNotModelled(const char*);",
    ]
    for call in sorted(calls):
        what = f"{OTHER_LIBRARIES[call]} ({call})" if call in OTHER_LIBRARIES else call
        lines.append(
            f'[[gnu::weak]] int {call}() {{ return simulatedCudaNotModelled("{what}"); }}'
        )
    lines += ["}", "namespace simulated_cuda {", "constexpr EntryPoint kCalls[] = {"]
    lines += [
        f'{{"{name}", {version}, "{symbol}"}},' for name, version, symbol in driver
    ]
    lines += ["};", "constexpr std::pair<int, const char*> kErrors[] = {"]
    lines += [f'{{{code}, "{name}"}},' for name, code in errors]
    lines += ["};", "const c10::ArrayRef<EntryPoint> kEntryPoints = kCalls;"]
    lines += [
        "const c10::ArrayRef<std::pair<int, const char*>> kErrorNames = kErrors;",
        "}",
    ]
    Path(out, "entry_points.cpp").write_text("\n".join(lines) + "\n")

    newer = "".join(
        f"{symbol}; " for _, version, symbol in driver if version > int(old_version)
    )
    Path(out, "old_driver.map").write_text(f"{{ local: {newer}}};\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
