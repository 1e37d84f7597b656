"""Operations that CUDA has and the CPU lacks, written with others."""

import torch

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")


def _softmax(operation):
    """Under autocast, CUDA's softmax reads float16 and writes float32."""

    def kernel(x, dim, half_to_float):
        x = x.float() if half_to_float else x
        return operation.out(x, dim, False, out=x.new_empty(x.shape))

    return kernel


def _softmax_backward(overload, out_name):
    def kernel(gradient, output, dim, input_dtype):
        result = gradient.new_empty(gradient.shape)
        return overload(gradient, output, dim, gradient.dtype, **{out_name: result}).to(input_dtype)

    return kernel


def _dropout(x, p, train):
    """The CPU's kernel takes no generator, and so would draw from the CPU's."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return x * mask * (0.0 if p == 1 else 1 / (1 - p)), mask


def _product_with_dtype(operation):
    def kernel(*arguments, **options):
        *tensors, dtype = arguments
        return operation(*(tensor.to(dtype) for tensor in tensors), **options)

    return kernel


def install():
    kernels = {
        "_softmax": _softmax(aten._softmax),
        "_log_softmax": _softmax(aten._log_softmax),
        "_softmax_backward_data": _softmax_backward(aten._softmax_backward_data.out, "grad_input"),
        "_log_softmax_backward_data": _softmax_backward(aten._log_softmax_backward_data.out, "out"),
        "native_dropout": _dropout,
    }
    for name in ("mm", "bmm", "addmm", "baddbmm"):
        kernels[f"{name}.dtype"] = kernels[f"{name}.dtype_out"] = _product_with_dtype(getattr(torch, name))
    for name, kernel in kernels.items():
        _library.impl(name, kernel, "CUDA")
