"""What PyTorch's CPU kernels allocate within one operator, which the meta device doesn't show."""

from __future__ import annotations

from typing import Any

import torch

from memguard.libraries.torch.compat import OperatorSchema
from memguard.libraries.torch.shapes import Output
from memguard.libraries.torch.storages import Layout
from memguard.words import names

# These first convert each operand to the result's dtype.
_CONVERTING = names("add sub mul div pow add_ sub_ mul_ div_ sum mean prod")
# The values that oneDNN writes for each step and unit of an LSTM, to keep for the backward pass.
_LSTM_KEPT = 5
# The same for the backward pass itself.
_LSTM_BACKWARD = 8


def as_on_cpu(operator: OperatorSchema, args: tuple[Any, ...], outputs: Any) -> Any:
    """The meta device's outputs, with the workspace that it leaves out of an LSTM's."""
    if operator.name != "mkldnn_rnn_layer" or not torch.is_grad_enabled():
        return outputs
    size = outputs[0].layout.nbytes * _LSTM_KEPT
    return *outputs[:3], Output(Layout((size,), (1,), torch.uint8), None)


def working_bytes(
    operator: OperatorSchema, args: tuple[Any, ...], made: list[torch.Tensor]
) -> float:
    """What the kernel holds for a moment, beyond its operands and its results."""
    match operator.name:
        case name if name in _CONVERTING and made:
            tensors = (each for each in args if isinstance(each, torch.Tensor))
            converted = sum(t.numel() for t in tensors if t.dtype != made[0].dtype)
            return int(made[0].itemsize * converted)
        case "_safe_softmax":
            return int(made[0].nbytes + made[0].numel())
        case "convolution":
            # oneDNN works on copies in a layout of its own.
            return max(int(args[0].nbytes), made[0].nbytes)
        case "convolution_backward":
            return int(args[0].nbytes + args[1].nbytes)
        case "mkldnn_rnn_layer":
            return 0 if torch.is_grad_enabled() else made[0].nbytes
        case "mkldnn_rnn_layer_backward":
            return int(args[7].nbytes * _LSTM_BACKWARD + args[0].nbytes)
        case "_transformer_encoder_layer_fwd":
            return _attention_bytes(args[0], heads=args[2])
        case "_native_multi_head_attention":
            return _attention_bytes(args[0], heads=args[4])
    return 0


def _attention_bytes(queries: torch.Tensor, heads: int) -> int:
    """The scores of all pairs, beside the projections."""
    batch, length, width = queries.shape
    return int(batch * length * (heads * length + 3 * width) * queries.itemsize)
