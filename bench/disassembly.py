"""Print the registers, spills and main-loop instructions of the GPU kernels, from their sm_90 code.

Needs no GPU. Exits with 1 if a kernel spills more than a register or passes its limit.
"""

import sys

from bench import cuda_offline, quantized_offline, sass, triton_ghost_offline, triton_offline

# Each gives the rows of one family of kernels.
SOURCES = (
    triton_offline.adder_rows,
    triton_ghost_offline.ghost_rows,
    cuda_offline.adder_rows,
    cuda_offline.ghost_rows,
    quantized_offline.triton_rows,
)


def table(rows: list[sass.Row]) -> str:
    lines = [
        "| Kernel | Registers | Spills | Instructions a term | Limit | Loads a term |",
        "| --- | --- | --- | --- | --- | --- |",
    ]
    for name, registers, spills, instructions, loads, limit in rows:
        lines.append(f"| {name} | {registers} | {spills} | {instructions:.2f} | {limit} | {loads:.3f} |")
    return "\n".join(lines)


def main() -> int:
    rows = [row for source in SOURCES for row in source()]
    print(table(rows))
    return int(not all(row.passes for row in rows))


if __name__ == "__main__":
    sys.exit(main())
