"""Time the CPU back end's matrix product by row count, on as many weights as SmolLM2-1.7B has."""

import argparse
import time
import timeit

import torch

from outrider.kernels.cpu import CpuKernels
from outrider.kernels.operations import LinearSpec
from outrider.kernels.weights import Weight, WeightFormat

OUTPUTS, INPUTS, MATRICES = 8192, 2048, 102


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 5, 6, 8, 12, 64])
    parser.add_argument("--instruction-set", help="avx512, avx2 or portable; by default the best that runs here")
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    memory = torch.ones(OUTPUTS * INPUTS * MATRICES // 4)
    seconds = min(timeit.repeat(memory.sum, number=1, repeat=10))
    print(f"merely reading a byte for each weight: {seconds * 1000:.0f} ms, {memory.nbytes / seconds / 1e9:.1f} GB/s")

    weight = torch.randn(OUTPUTS, INPUTS).bfloat16()
    print("rows (ms)", *(f"{rows:6}" for rows in args.rows))
    for name in ("int8", "bfloat16"):
        kernels = CpuKernels(args.threads, args.instruction_set)
        matrices = [
            kernels.linear(LinearSpec(Weight(weight, WeightFormat.INT8 if name == "int8" else WeightFormat.DENSE)))
            for _ in range(MATRICES)
        ]
        best = dict.fromkeys(args.rows, float("inf"))
        for rows in args.rows * 5:
            x = torch.randn(rows, INPUTS)
            start = time.perf_counter()
            for matrix in matrices:
                matrix(x)
            best[rows] = min(best[rows], time.perf_counter() - start)
        print(f"{name:9}", *(f"{seconds * 1000:6.0f}" for seconds in best.values()))


if __name__ == "__main__":
    main()
