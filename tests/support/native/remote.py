"""A native library in another process. runner.cpp is the other end, and describes the messages."""

import contextlib
import ctypes
import os
import struct
import subprocess
import tempfile

# Fresh heap memory is filled with NaN, or by glibc with -1.7e38, so that a kernel cannot lean on zeros.
_POISONED_HEAP = {"ASAN_OPTIONS": "malloc_fill_byte=255:max_malloc_fill_size=4194304", "MALLOC_PERTURB_": "1"}


class RunnerDied(AssertionError):
    """A crash or a sanitizer's report. Not a RuntimeError, which a test might be expecting."""


class RemoteLibrary:
    """Stands in for `adderops.backends.native.Library`. The call after a crash starts a new process."""

    def __init__(self, command):
        self._command = [str(word) for word in command]
        self._process = None
        self.threads = None  # overrides the runtime's
        self.starves = False  # whether each call first has each of its allocations fail in turn
        self.calls = self.failed_allocations = 0

    def call(self, entry, params, tensors, runtime, constants=None):
        self.calls += 1
        tensors = (*constants.tensors, *tensors) if constants else tensors
        threads = self.threads or runtime.threads
        blocks, places = _blocks(tensors)
        request = [
            _string(entry.encode()),
            _string(bytes(params)),
            _numbers(threads, self.starves, len(blocks)),
        ]
        for begin, end in blocks:
            request += [_numbers(begin % 16, end - begin), _memory(begin, end)]
        request += [_numbers(len(places)), *(_numbers(*place) for place in places)]
        if self._process is None:
            self._start()
        try:
            self._process.stdin.writelines(request)
            self._process.stdin.flush()
            error = self._read(*struct.unpack("q", self._read(8)))
            self.failed_allocations += struct.unpack("q", self._read(8))[0]
            for begin, end in blocks:
                memory, content = _memory(begin, end), self._read(end - begin)
                if content != memory.tobytes():  # an input may be mapped read-only
                    memory[:] = content
        except (BrokenPipeError, EOFError):
            raise RunnerDied(f"{entry}: {self._stop()[1]}") from None
        except BaseException:  # an interrupted exchange cannot be resumed
            self._process.kill()
            self._stop()
            raise
        if error:
            raise RuntimeError(f"{entry}: {error.decode()}")

    def close(self):
        """End the process, which is when leaks are reported."""
        if self._process is not None:
            status, report = self._stop()
            if status:
                raise RunnerDied(report)

    def _start(self):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the process)
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            self._command,
            stdin=pipe,
            stdout=pipe,
            stderr=self._log,
            env=_POISONED_HEAP | os.environ,
            pipesize=1 << 20,
        )

    def _read(self, size):
        data = self._process.stdout.read(size)
        if len(data) != size:
            raise EOFError
        return data

    def _stop(self):
        process, self._process = self._process, None
        with contextlib.suppress(BrokenPipeError):
            process.stdin.close()
        process.stdout.close()
        status = process.wait()
        with self._log as log:
            log.seek(0)
            return status, f"the runner ended with status {status}\n{log.read().decode(errors='replace')}"


def _blocks(tensors):
    """Disjoint address ranges that hold the tensors, and each tensor's range and offset in it."""
    spans = {i: _span(t) for i, t in enumerate(tensors) if t is not None and t.data_ptr()}
    blocks, places = [], [(-1, 0)] * len(tensors)
    for i in sorted(spans, key=spans.get):
        begin, end = spans[i]
        if not blocks or begin >= blocks[-1][1]:
            blocks.append([begin, end])
        blocks[-1][1] = max(blocks[-1][1], end)
        places[i] = len(blocks) - 1, begin - blocks[-1][0]
    return blocks, places


def _span(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1 if tensor.numel() else 0) * tensor.element_size()


def _memory(begin, end):
    return memoryview((ctypes.c_char * (end - begin)).from_address(begin)).cast("B")


def _numbers(*values):
    return struct.pack(f"{len(values)}q", *values)


def _string(data):
    return _numbers(len(data)) + data
