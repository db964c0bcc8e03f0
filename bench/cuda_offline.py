"""The CUDA library's rows of the disassembly report. Run alone, it prints the cost of whole stages."""

import functools
import re
from collections.abc import Iterator

from adderops.backends import native
from bench import sass

LIBRARY = native.DIRECTORY / "libadderops_cuda.so"

_PASSES = (("forward", sass.ABSOLUTE), ("input gradient", sass.SATURATE))
_STAGE_TERMS = 8 * 8 * 8  # a thread's pixels and channels, and a stage's depth
_GHOST_KERNELS = {
    "ghost_sweep.*GoalE0": "output",
    "ghost_sweep.*GoalE1": "second statistics",
    "ghost_sweep.*GoalE2": "second norm's gradients",
    "ghost_backward": "input and weight gradients",
}
_WINDOW_TERMS = 4 * 4 * 7  # a patch's columns and channels, and the taps of a row


def adder_rows() -> list[sass.Row]:
    """No rows if the library was not built for sm_90."""
    return [kernel.row(label, term) for label, term, kernel, _ in _tiled()]


def ghost_rows() -> list[sass.Row]:
    """The loop over a window's rows, where a term is one multiply-add of a filter 7 wide."""
    rows = []
    for kernel in kernels():
        for pattern, label in _GHOST_KERNELS.items():
            if re.search(pattern, kernel.name):
                loops = [loop for loop in kernel.loops() if _count(sass.MULTIPLY_ADD, loop) == _WINDOW_TERMS]
                loop = max(loops, key=len)
                costs = len(loop) / _WINDOW_TERMS, _count("LDS", loop) / _WINDOW_TERMS
                rows.append(sass.Row(f"cuda Ghost {label}", kernel.registers, kernel.spills, *costs, 2.0))
    return rows


def stage_costs() -> dict[str, tuple[float, float]]:
    """Instructions a term in a float32 stage, with its loads and barrier: contiguous, and channels-last."""
    costs = {}
    for label, term, kernel, loads in _tiled():
        loop = kernel.main_loop(term)
        repeats = _STAGE_TERMS // _count(term, loop) - 1
        paths = [
            path for path in _stage_paths(kernel, term) if _count(term, path) and not _count("U16", path)
        ]
        contiguous = min(len(path) for path in paths if _count(r"LDG\.E\.CONSTANT", path) >= loads)
        channels_last = min(len(path) for path in paths if _count(r"LDG\.E\.128", path))
        again = repeats * len(loop)
        costs[label] = (contiguous + again) / _STAGE_TERMS, (channels_last + again) / _STAGE_TERMS
    return costs


@functools.cache
def kernels() -> list[sass.Kernel]:
    return sorted(sass.kernels(LIBRARY)) if LIBRARY.exists() else []


def _tiled() -> Iterator[tuple[str, str, sass.Kernel, int]]:
    """Each tiled kernel's label, the mark of its terms, its code, and a thread's loads in a stage."""
    for kernel in kernels():
        if match := re.search(r"adder_tiled.*PassE(\d).*TileILi(\d+)ELi(\d+)E", kernel.name):
            index, pixels, channels = map(int, match.groups())
            name, term = _PASSES[index]
            yield f"cuda {name}, {pixels}x{channels}", term, kernel, 512 // channels + 512 // pixels


def _stage_paths(kernel: sass.Kernel, term: str) -> Iterator[list[str]]:
    """Every way through the loop over stages, taking each inner loop once."""
    stage = min((loop for loop in kernel.loops() if _count(term, loop) and _count("BAR", loop)), key=len)
    start = int(stage[-1].rsplit(maxsplit=1)[-1], 16)

    def paths(first: int, before: list[str]) -> Iterator[list[str]]:
        for index in range(first, len(stage)):
            branch = re.fullmatch(r"(@\S+ )?BRA\b.*(0x[0-9a-f]+)", stage[index])
            if branch and (target := (int(branch[2], 16) - start) // 16) > index:
                yield from paths(target, before + stage[first : index + 1])
                if not branch[1]:
                    return
        yield before + stage[first:]

    return paths(0, [])


def _count(pattern: str, instructions: list[str]) -> int:
    return len(re.findall(pattern, "\n".join(instructions)))


if __name__ == "__main__":
    print("| Kernel | Contiguous | Channels-last |\n| --- | --- | --- |")
    for label, (contiguous, channels_last) in stage_costs().items():
        print(f"| {label} | {contiguous:.2f} | {channels_last:.2f} |")
