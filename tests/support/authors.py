"""A stand-in for the AdderNet authors' layer: its attribute names, and its rescaling inside backward."""

import torch
from torch import nn

import plain


class adder2d(nn.Module):
    eta = 0.2

    def __init__(self, inputs, outputs, kernel_size, stride=1, padding=0, bias=False):
        super().__init__()
        self.stride, self.padding, self.bias = stride, padding, bias
        self.adder = nn.Parameter(torch.randn(outputs, inputs, kernel_size, kernel_size))
        if bias:
            self.b = nn.Parameter(torch.rand(outputs))

    def forward(self, input):
        weight = self.adder.clone()
        if weight.requires_grad:
            weight.register_hook(lambda grad: plain.rescaled(grad, self.eta))
        return plain.adder_conv2d(input, weight, self.b if self.bias else None, self.stride, self.padding)
