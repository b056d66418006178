"""A Llama-shaped layer in eleven kernels, not forty: even in a graph each one costs microseconds."""

from typing import Any

from torch import Tensor, nn

from ...model.attention import AttentionInputs
from ...model.bridge import BoundMask
from ...tensor_parallel.seam import seam_of
from .joining import joined
from .pointwise import gate, rms_norm, rotate

# By name, because a probe cannot be trusted to set off all that a similar layer may do, such as clipping.
_KNOWN = frozenset({"LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"})


class FusedLayer(nn.Module):
    """Is called as the stock layer is, and shares its weights. Works in place."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        if type(layer).__name__ not in _KNOWN or not type(layer.mlp.act_fn).__name__.startswith("SiLU"):
            raise NotImplementedError("only Llama, Mistral, Qwen2 and Qwen3 layers with SiLU have a fused form")
        attention, mlp = layer.self_attn, layer.mlp
        self._stock = layer
        self._qkv = joined([attention.q_proj, attention.k_proj, attention.v_proj])
        self._gate_up = joined([mlp.gate_proj, mlp.up_proj])
        self._heads = attention.q_proj.out_features // attention.head_dim
        self._key_heads = attention.k_proj.out_features // attention.head_dim
        self._epsilon = layer.input_layernorm.variance_epsilon
        self._head_norms = (attention.q_norm.weight, attention.k_norm.weight) if hasattr(attention, "q_norm") else None

    def forward(
        self, hidden: Tensor, *, attention_mask: BoundMask, position_embeddings: tuple[Tensor, Tensor], **_: object
    ) -> Tensor:
        stock, rows = self._stock, hidden[0]
        normed = rms_norm(rows, stock.input_layernorm.weight, self._epsilon)
        _add_product(rows, stock.self_attn.o_proj, self._attend(normed, attention_mask, *position_embeddings))
        normed = rms_norm(rows, stock.post_attention_layernorm.weight, self._epsilon)
        _add_product(rows, stock.mlp.down_proj, gate(self._gate_up(normed)))
        return hidden

    def _attend(self, normed: Tensor, mask: BoundMask, cos: Tensor, sin: Tensor) -> Tensor:
        turning = self._heads + self._key_heads
        heads = self._qkv(normed).view(len(normed), turning + self._key_heads, -1)
        turned = rotate(heads[:, :turning], cos[0], sin[0], self._heads, self._head_norms, self._epsilon)
        inputs = AttentionInputs(
            query=turned[:, : self._heads],
            key=turned[:, self._heads :],
            value=heads[:, turning:],
            scale=self._stock.self_attn.scaling,
            window=mask.window,
        )
        return mask.attend(inputs).flatten(1)


def _add_product(rows: Tensor, linear: nn.Module, inputs: Tensor) -> None:
    if type(linear) is nn.Linear and linear.bias is None and not seam_of(linear):
        rows.addmm_(inputs, linear.weight.T)  # the sum comes free with the product
    else:
        rows.add_(linear(inputs))
