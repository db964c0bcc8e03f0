"""What `fuse` makes of max-pooling among adder layers."""

from typing import Any

from torch import nn

from adderops.layers import fusible
from adderops.ops import max_pool


class FusedMaxPool2d(nn.MaxPool2d):
    """Finds no indices where no gradient needs them. In every other case it is torch's own."""

    def forward(self, input: Any) -> Any:
        if self.return_indices or not fusible.is_cpu_inference(input):
            return super().forward(input)
        options = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        output = max_pool.forward(input, options)
        return super().forward(input) if output is None else output
