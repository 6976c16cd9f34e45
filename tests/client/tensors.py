"""Tensors that are not plain memory on the host, and stand-ins for those of a GPU."""

import functools

import torch
from torch.utils._pytree import tree_map


@functools.cache
def lazy_device():
    """Torch's lazy device, whose tensors all have a null pointer. It can be started only once."""
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    return torch.device("lazy")


class Wrapper(torch.Tensor):
    """A subclass with a null pointer, which keeps its data in `inner` and hands out copies of it."""

    @staticmethod
    def __new__(cls, inner):
        form = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "dtype": inner.dtype}
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, **form)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        args = tree_map(lambda each: each.inner if isinstance(each, Wrapper) else each, args)
        result = function(*args, **(kwargs or {}))
        return tree_map(lambda each: cls(each) if isinstance(each, torch.Tensor) else each, result)

    def numpy(self, force=False):
        return self.inner.numpy().copy()


class OnGpu(torch.Tensor):
    """Claims not to be on the CPU. `downloads` gains the host tensor of each copy, or None for a temporary one."""

    is_cpu = False
    downloads: list

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.numpy, torch.Tensor.cpu):
            cls.downloads.append(None)
        elif function is torch.Tensor.copy_ and not isinstance(args[0], cls):
            assert args[0].dtype == args[1].dtype, "torch would cast through a temporary on the host"
            cls.downloads.append(args[0])
        return super().__torch_function__(function, types, args, kwargs)


def freed(tensor):
    """The tensor with its memory given back, as FSDP leaves a parameter."""
    tensor.untyped_storage().resize_(0)
    return tensor
