"""Runs the PTX that Triton compiles on the host, with NumPy, on CPU tensors.

Triton's interpreter runs a kernel's Python. This runs what the compiler made of it: its layouts, vector
accesses, integer widths and inline assembly. An access that is misaligned, or outside the launch's tensors or
shared memory, raises. A register holds one value for each thread of the grid, and all threads at the same
place advance together, so a missing barrier goes unseen. Approximate instructions are computed exactly.
"""

import ctypes
import functools
import itertools
import operator
import re

import numpy as np
import torch
from adderops.kernels.launch import span

_TYPES = {f"{kind}{bits}": np.dtype(f"{letter}{bits // 8}") for bits in (8, 16, 32, 64)
          for kind, letter in ("bu", "uu", "si")}  # fmt: skip
_TYPES |= {"f16": np.dtype("f2"), "f32": np.dtype("f4"), "f64": np.dtype("f8")}
_TYPES |= {"bf16": np.dtype("u2"), "pred": np.dtype(bool)}
_WARP = 32
# Threads wait before these until no other thread can advance.
_COLLECTIVE = ("bar", "shfl", "ldmatrix", "stmatrix")


class Fault(AssertionError):
    pass


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _fma(a, b, c):
    wide = np.float64 if a.dtype == np.float32 else np.longdouble
    return (a.astype(wide) * b + c).astype(a.dtype)


def _byte_distances(a, b, total):
    distances = (np.abs((a >> bits & 255).astype("i4") - (b >> bits & 255)) for bits in range(0, 32, 8))
    return total + sum(distances).astype("u4")


def _bit_field(a, start, length):
    return a << (8 * a.itemsize - start - length) >> (8 * a.itemsize - length)


# Each takes and returns values of the instruction's type.
_PLAIN = {
    "abs": np.abs, "add": operator.add, "and": operator.and_, "bfe": _bit_field, "div": _divide,
    "ex2": np.exp2, "fma": _fma, "mad.lo": lambda a, b, c: a * b + c, "max": np.fmax, "max.NaN": np.maximum,
    "min": np.fmin, "min.NaN": np.minimum, "mov": lambda a: a, "mul": operator.mul, "mul.lo": operator.mul,
    "min.NaN.xorsign.abs": lambda a, b: np.minimum(abs(a), abs(b)) * np.copysign(1, a) * np.copysign(1, b),
    "neg": operator.neg, "not": operator.invert, "or": operator.or_, "rcp": np.reciprocal, "rem": np.fmod,
    "sqrt": np.sqrt, "sub": operator.sub, "vabsdiff4.add": _byte_distances, "xor": operator.xor,
}  # fmt: skip
_ROUNDINGS = {"rn", "approx", "full", "ftz", "uni", "sync", "aligned"}


def _comparison(name):
    if name in ("nan", "num"):
        return lambda a, b: (np.isnan(a) | np.isnan(b)) ^ (name == "num")
    compare = getattr(operator, name[:2])
    if name.endswith("u"):
        return lambda a, b: compare(a, b) | np.isnan(a) | np.isnan(b)
    return (lambda a, b: (a < b) | (a > b)) if name == "ne" else compare


def _conversion(to, source):
    def convert(value):
        if source == "bf16":
            value = (value.astype("u4") << 16).view("f4")
        if to == "bf16":
            return torch.tensor(value).bfloat16().view(torch.uint16).numpy()
        return value.astype(_TYPES[to])

    return convert


def _arithmetic(name, types):
    """The function of an instruction that only computes, and its operands' types."""
    own, (first, *options) = types[-1], name.split(".")
    if name in _PLAIN:
        return _PLAIN[name], (own,) * 3
    if first == "setp" and len(options) == 1:
        return _comparison(options[0]), (own, own)
    if name == "selp":
        return lambda a, b, choice: np.where(choice, a, b), (own, own, "pred")
    if name in ("cvt", "cvt.rzi"):
        return _conversion(*types), (own,)
    if name in ("shl", "shr"):
        shift = np.left_shift if name == "shl" else np.right_shift
        return lambda a, bits: shift(a, np.minimum(bits, 64).astype(a.dtype)), (own, "u32")
    if name in ("mul.wide", "mad.wide"):
        wide = f"{own[0]}{2 * int(own[1:])}"
        return lambda a, b, c=0: a.astype(_TYPES[wide]) * b + c, (own, own, wide)
    if name == "mul.hi" and own[1:] != "64":
        return lambda a, b: (a.astype(f"{a.dtype.kind}8") * b >> 8 * a.itemsize).astype(a.dtype), (own, own)
    raise NotImplementedError(f"PTX's {name}.{own}")


def _operand(text, type):
    """A function from the registers to the operand's values."""
    dtype = _TYPES[type]
    if re.match(r"-?\d", text):
        bits = int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.removesuffix("U"), 0)
        constant = np.array([bits % 2**64], "u8").astype(f"u{dtype.itemsize}")
        constant = constant != 0 if type == "pred" else constant.view(dtype)
        return lambda registers: constant

    def read(registers):
        value = registers[text]
        if value.dtype is dtype:
            return value
        return value.view(dtype) if value.itemsize == dtype.itemsize else value.astype(dtype)

    return read


def _address(text):
    base, _, offset = text.strip("[]").partition("+")
    offset, wide = int(offset or 0), base.startswith("%rd")
    read = _operand(base, "s64" if wide else "s32")
    return lambda registers: read(registers) + offset


def _instruction(opcode, operands):
    """A function of the grid and of the mask of the threads that execute it, which is None for all."""
    words = opcode.replace("::cta", "").split(".")
    types = [word for word in words if word in _TYPES]
    name = ".".join(word for word in words if word not in _TYPES and word not in _ROUNDINGS)
    vectors = [each.strip("{}").split(",") for each in operands]
    if words[0] == "bar":
        return lambda grid, mask: None
    if name == "ld.param":
        read = _operand(operands[1].strip("[]"), types[0])
        return lambda grid, mask: grid.set(operands[0], read(grid.registers), mask)
    if words[0] in ("ld", "st", "ldmatrix", "stmatrix"):
        return _transfer(words, types[0], operands, vectors)
    if name in ("shfl.bfly", "shfl.idx") and operands[3] == "31":
        value, lane = _operand(operands[1], "b32"), _operand(operands[2], "s32")

        def shuffle(grid, mask):
            lanes = lane(grid.registers) % _WARP
            source = grid.thread ^ lanes if name == "shfl.bfly" else grid.thread & -_WARP | lanes
            grid.set(operands[0], grid.each(value(grid.registers))[source], mask)

        return shuffle
    if name == "mov" and len(vectors[0]) + len(vectors[1]) > 2:
        return _repacking(types[0], *vectors)
    function, operand_types = _arithmetic(name, types)
    reads = [_operand(*each) for each in zip(operands[1:], operand_types, strict=False)]
    return lambda grid, mask: grid.set(operands[0], function(*[read(grid.registers) for read in reads]), mask)


def _repacking(type, targets, sources):
    whole, part = _TYPES[type], f"b{int(type[1:]) // max(len(targets), len(sources))}"
    reads = [_operand(each, part if len(sources) > 1 else type) for each in sources]

    def repack(grid, mask):
        joined = np.stack([grid.each(read(grid.registers)) for read in reads], 1)
        parts = joined.view(_TYPES[part] if len(targets) > 1 else whole)
        for target, values in zip(targets, parts.T, strict=True):
            grid.set(target, values, mask)

    return repack


def _transfer(words, type, operands, vectors):
    loads, matrices = words[0].startswith("ld"), words[0].endswith("matrix")
    if "trans" in words:
        raise NotImplementedError("PTX's transposed matrices")
    type = "b32" if matrices else type
    dtype, shared = _TYPES[type], "shared" in words
    address, names = _address(operands[loads]), vectors[not loads]
    reads = [_operand(name, type) for name in names]

    def transfer(grid, mask):
        at = grid.each(address(grid.registers))
        if matrices:  # lane 8·matrix + row gives a row's address, and lanes 4·row to 4·row + 3 hold it
            rows = (grid.thread & -_WARP) + grid.thread % _WARP // 4
            starts = [at[rows + 8 * matrix] + grid.thread % 4 * 4 for matrix in range(len(names))]
            places = [grid.locate(shared, start, dtype, 1, mask) for start in starts]
        else:
            memory, index = grid.locate(shared, at, dtype, len(names), mask)
            places = [(memory, index + i) for i in range(len(names))]
        for name, read, (memory, index) in zip(names, reads, places, strict=True):
            if not loads:
                values = grid.each(read(grid.registers))
                memory[index] = values if mask is None else values[mask]
            elif mask is None:
                grid.set(name, memory[index], None)
            else:
                values = np.zeros(len(mask), dtype)
                values[mask] = memory[index]
                grid.set(name, values, mask)

    return transfer


@functools.cache
def _parse(ptx):
    """The parameters' names, the statements as (guard, opcode, action), and each label's place among them."""
    entry = re.sub(r"//.*|\.loc\s.*", "", ptx[ptx.index(".entry") :].partition(".section")[0])
    head, body = entry.split("{", 1)
    statements, labels = [], {}
    for text in body.split(";")[:-1]:
        labels |= dict.fromkeys(re.findall(r"(\$\w+):", text), len(statements))
        text = re.sub(r"\$\w+:", "", text).lstrip("{} \t\n")
        if text.startswith("."):
            continue
        negated, guard, opcode, rest = re.fullmatch(r"(?:@(!?)(\S+)\s+)?(\S+)(.*)", text, re.DOTALL).groups()
        operands = re.findall(r"\{.*?\}|[^,]+", "".join(rest.split()))
        first = opcode.partition(".")[0]
        action = "".join(operands) if first in ("bra", "ret") else _instruction(opcode, operands)
        statements.append((guard and (guard, bool(negated)), first, action))
    return re.findall(r"\w+_param_\d+", head), statements, labels


class _Grid:
    def __init__(self, kernel, programs, tensors):
        threads = _WARP * kernel.metadata.num_warps
        self.thread = np.arange(len(programs) * threads)
        self.registers = {
            "%tid.x": (self.thread % threads).astype("u4"),
            "%ctaid.x": np.repeat(programs, threads).astype("u4"),
            "global_smem": np.zeros(1, "u4"),
        }
        self.shared_bytes, pitch = kernel.metadata.shared, (kernel.metadata.shared + 15) & -16
        self.shared = np.full(len(programs) * pitch, 255, "u1")
        self.shared_start = self.thread // threads * pitch
        spans = sorted((t.data_ptr(), t.data_ptr() + span(t) * t.itemsize) for t in tensors if t.numel())
        self.starts = np.array([start for start, _ in spans])
        self.ends = np.array([0, *itertools.accumulate((end for _, end in spans), max)])
        # One array over all the tensors. What lies between them is never touched.
        self.base = spans[0][0] & -16
        size = (int(self.ends[-1]) - self.base + 15) & -16
        self.memory = np.frombuffer((ctypes.c_char * size).from_address(self.base), "u1")

    def each(self, values):
        """A value that all threads share is held once."""
        return values if len(values) > 1 else values.repeat(len(self.thread))

    def set(self, name, values, mask):
        if values.itemsize < (size := 8 if name[:3] == "%rd" else 2 if name[:3] == "%rs" else 0):
            values = values.astype(f"{values.dtype.kind}{size}")  # a narrow load extends its value
        if mask is not None and name in self.registers:
            values = np.where(mask, values, self.registers[name].view(values.dtype))
        self.registers[name] = values

    def locate(self, shared, at, dtype, count, mask):
        """The memory as elements, and the first element of each executing thread."""
        chosen, size = slice(None) if mask is None else mask, dtype.itemsize * count
        at = at[chosen]
        if (at & size - 1).any():
            raise Fault(f"a misaligned access of {size} bytes")
        if shared:
            memory, inside = self.shared, (at >= 0) & (at + size <= self.shared_bytes)
            at = at + self.shared_start[chosen]
        else:
            memory, inside = self.memory, at + size <= self.ends[self.starts.searchsorted(at, "right")]
            inside, at = inside & (at > 0), at - self.base
        if not inside.all():
            raise Fault(f"an access outside {'shared memory' if shared else 'every tensor'}")
        return memory.view(dtype), at // dtype.itemsize

    def run(self, statements, labels):
        done = len(statements)
        places, waiting = np.zeros(len(self.thread), int), np.zeros(len(self.thread), bool)
        while (place := places.min()) < done:
            if (ahead := np.where(waiting, done, places).min()) < done:
                place = ahead
            active = places == place
            if statements[place][1] in _COLLECTIVE and ahead < done:
                waiting |= active
                continue
            waiting &= ~active
            places = np.where(active, self._advance(statements, labels, place, active), places)

    def _advance(self, statements, labels, start, active):
        """Runs up to a branch that the threads do not take alike, and returns where each goes on."""
        everyone, place = None if active.all() else active, start
        while True:
            guard, opcode, action = statements[place]
            if everyone is not None and place != start and opcode in _COLLECTIVE:
                return place
            mask, place = everyone, place + 1
            if guard:
                mask = (self.registers[guard[0]] ^ guard[1]) & active
                if not mask.any():
                    continue
            if opcode not in ("bra", "ret"):
                action(self, mask)
                continue
            target = labels[action] if opcode == "bra" else len(statements)
            if opcode == "ret" or everyone is not None or (mask is not None and not mask.all()):
                return target if mask is None else np.where(mask, target, place)
            place = target


def run(kernel, programs, arguments):
    """Runs some programs of a compiled kernel, with the arguments that its launch was given."""
    parameters, statements, labels = _parse(kernel.asm["ptx"])
    grid = _Grid(kernel, programs, [each for each in arguments if isinstance(each, torch.Tensor)])
    typed = zip(kernel.src.signature.values(), arguments, strict=True)
    passed = [(type, value) for type, value in typed if type != "constexpr"]
    for name, (type, value) in zip(parameters, [*passed, ("i64", 0), ("i64", 0)], strict=True):  # no scratch
        type, value = ("i64", value.data_ptr()) if type[0] == "*" else (type, value)
        grid.registers[name] = np.array([value], _TYPES[type.replace("fp", "f").replace("i", "s")])
    with np.errstate(all="ignore"):
        grid.run(statements, labels)
