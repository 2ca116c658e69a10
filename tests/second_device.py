"""A stand-in for an accelerator. Its tensors claim the meta device and hold real numbers.

As on CUDA, an operation on tensors of both devices raises, unless it is a copy or an index. Each transfer is counted,
and each call of torch's attention is noted.
"""

import contextlib
from collections import Counter
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import CausalBias
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")

_aten = torch.ops.aten
_MAY_MIX = {_aten.copy_, _aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_}


class Call(NamedTuple):
    shapes: tuple
    may_use_cudnn: bool
    """torch sends a call under a causal bias to its flash or efficient kernel."""
    mask_bytes: int


class Log:
    def __init__(self):
        self.transfers, self.calls, self.masks, self.racing_sums = Counter(), [], {}, []


LOG = Log()


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, real):
        layout = {"strides": real.stride(), "storage_offset": real.storage_offset(), "dtype": real.dtype}
        with torch.inference_mode(False):
            tensor = torch.Tensor._make_wrapper_subclass(cls, real.shape, device=DEVICE, **layout)
        tensor.real_values = real
        return tensor

    def __repr__(self):
        return f"Remote({self.real_values})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _compute(operation, args, kwargs or {})


def _names_it(kwargs):
    return kwargs.get("device") is not None and torch.device(kwargs["device"]) == DEVICE


def _compute(operation, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    is_remote = any(isinstance(tensor, Remote) for tensor in tensors)
    if is_remote and (local := sum(not isinstance(tensor, Remote) and tensor.ndim > 0 for tensor in tensors)):
        if operation.overloadpacket not in _MAY_MIX:
            raise RuntimeError(f"{operation} has tensors on two devices")
        LOG.transfers["up"] += local
    stays = _names_it(kwargs) if kwargs.get("device") is not None else is_remote
    if operation.overloadpacket is _aten._to_copy and stays != is_remote:
        LOG.transfers["up" if stays else "down"] += 1
    if operation.overloadpacket in (_aten._local_scalar_dense, _aten.nonzero):
        LOG.transfers["down"] += 1
    real_args, real_kwargs = tree_map_only(Remote, lambda tensor: tensor.real_values, (args, kwargs))
    _note_racing_sum(operation.overloadpacket, real_args)
    result = operation(*real_args, **real_kwargs | ({"device": "cpu"} if _names_it(kwargs) else {}))
    if operation._schema.is_mutable:
        return args[0]
    return tree_map_only(torch.Tensor, Remote, result) if stays else result


def _note_racing_sum(operation, args):
    """The sums that torch's docs list as having no fixed order on CUDA."""
    if operation in (_aten.index_add, _aten.index_add_):
        is_racing = len(args[2].unique()) < len(args[2])
    else:
        is_racing = operation in (_aten.cumsum, _aten.cumsum_, _aten.scatter_add, _aten.scatter_add_)
        is_racing = is_racing and args[0].is_floating_point()
    LOG.racing_sums += [operation] * is_racing


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:
            if (parts := operation.decompose(*args, **kwargs)) is not NotImplemented:
                return parts
        is_ours = _names_it(kwargs) or any(isinstance(leaf, Remote) for leaf in tree_leaves((args, kwargs)))
        return _compute(operation, args, kwargs) if is_ours else operation(*args, **kwargs)


class _Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention and isinstance(args[0], Remote):
            return _attention(*args, **kwargs)
        if function in (torch.tensor, torch.as_tensor) and _names_it(kwargs) and not torch.is_tensor(args[0]):
            return function(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(args[0], Remote):
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.as_tensor(one) if isinstance(one, list | np.ndarray) else one for one in parts)
            args = (args[0], index, *args[2:])
        return function(*args, **kwargs)


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    is_bias = isinstance(attn_mask, CausalBias)
    stored = 0 if is_bias or attn_mask is None else note_mask(attn_mask.real_values)
    shapes = (*query.shape[::2], key.shape[2], is_causal, type(attn_mask))
    LOG.calls.append(Call(shapes, torch.backends.cuda.cudnn_sdp_enabled() and not is_bias, stored))
    if is_bias:
        assert (attn_mask.seq_len_q, attn_mask.seq_len_kv) == (query.shape[2], key.shape[2])
        attn_mask = torch.ones(shapes[1:3], dtype=torch.bool, device=DEVICE).tril(shapes[2] - shapes[1])
    return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)


def note_mask(mask):
    """Keep its memory, so that no later mask can have the same address. Returns its size."""
    storage = mask.untyped_storage()
    LOG.masks[storage.data_ptr()] = storage
    return storage.nbytes()


@contextlib.contextmanager
def _without_autocast():
    """torch refuses any question about autocast on the meta device."""
    is_enabled, dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    with (
        mock.patch("torch.is_autocast_enabled", lambda device="cpu": is_enabled("cpu")),
        mock.patch("torch.get_autocast_dtype", lambda device: dtype("cpu")),
        mock.patch("torch.autocast", lambda *_, **__: contextlib.nullcontext()),
    ):
        yield


@contextlib.contextmanager
def running():
    LOG.__init__()
    with _Functions(), _Operations(), _without_autocast():
        yield LOG


def moved(model):
    weights = {weight: torch.nn.Parameter(Remote(weight.data), weight.requires_grad) for weight in model.parameters()}
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            setattr(module, name, weights[weight])
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, Remote(buffer))
    return model
