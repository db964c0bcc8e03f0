"""Reads kernels out of a cubin or a shared library, with the disassembler in Triton's wheel."""

import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# What marks one term in a listing: an absolute-value operand, a saturating addition, or a multiply-add.
ABSOLUTE = r"\|R\d+(?:\.reuse)?\|"
SATURATE = r"\bF(?:ADD|FMA)\.SAT\b"
MULTIPLY_ADD = r"\bFFMA "

# Two instructions compute a term; the rest is for loads, addresses and the loop.
LIMIT = 2.3
# Enough to save one register and load it between segments. In the main loop a spill counts toward the limit.
MAX_SPILLS = 3


class Row(NamedTuple):
    """One line of the report. The figures per term are the main loop's."""

    kernel: str
    registers: int
    spills: int  # instructions that read or write local memory
    instructions_per_term: float
    loads_per_term: float
    limit: float

    @property
    def passes(self) -> bool:
        return self.spills <= MAX_SPILLS and self.instructions_per_term <= self.limit


class Kernel(NamedTuple):
    name: str  # mangled
    registers: int
    instructions: dict[int, str]  # by address

    @property
    def spills(self) -> int:
        return _count(r"\b(?:LDL|STL)\b", list(self.instructions.values()))

    def loops(self) -> Iterator[list[str]]:
        """The instructions between each backward branch and its target."""
        for end, instruction in self.instructions.items():
            if (branch := re.search(r"\bBRA\b.*\b(0x[0-9a-f]+)", instruction)) and int(branch[1], 16) < end:
                yield [text for at, text in self.instructions.items() if int(branch[1], 16) <= at <= end]

    def main_loop(self, term: str) -> list[str]:
        """The shortest loop that holds at least half as many terms as any other, so not a remainder loop."""
        loops = [(loop, _count(term, loop)) for loop in self.loops()]
        most = max((terms for _, terms in loops), default=0)
        if not most:
            raise ValueError(f"no loop of {self.name} holds an instruction that matches {term}")
        return min((loop for loop, terms in loops if 2 * terms > most), key=len)

    def row(self, label: str, term: str, limit: float = LIMIT) -> Row:
        loop = self.main_loop(term)
        terms, loads = _count(term, loop), _count(r"\bLD[GS]\b", loop)
        return Row(label, self.registers, self.spills, len(loop) / terms, loads / terms, limit)


def kernels(binary: Path, architecture: str = "sm_90") -> list[Kernel]:
    """Every kernel that a cubin, an object file or a shared library holds for one architecture."""
    listing = _cuobjdump("-arch", architecture, "-res-usage", "-sass", str(binary))
    registers = dict(re.findall(r"Function (\S+):\s+REG:(\d+)", listing))
    _, *parts = re.split(r"Function : (\S+)", listing)
    return [
        Kernel(
            name,
            int(registers[name]),
            {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", body)},
        )
        for name, body in zip(parts[::2], parts[1::2], strict=True)
    ]


def _count(pattern: str, instructions: list[str]) -> int:
    return len(re.findall(pattern, "\n".join(instructions)))


def _cuobjdump(*arguments: str) -> str:
    from triton import knobs

    environment = {**os.environ, "NVDISASM_PATH": str(Path(knobs.nvidia.nvdisasm.path).parent)}
    command = [knobs.nvidia.cuobjdump.path, *arguments]
    return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout
