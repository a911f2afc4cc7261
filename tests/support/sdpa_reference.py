"""F.scaled_dot_product_attention: its formula, and one way to call it on every supported torch."""

import torch
import torch.nn.functional as F

from gpuops._selfcheck.attention import attention_weights, grouped

TAKES_A_MASK_WITH_IS_CAUSAL = torch.__version__ < "2.14"


def exact_attention(query, key, value, attn_mask=None, is_causal=False, scale=None, kept=1):
    bias = 0
    if attn_mask is not None:
        bias = attn_mask.double().log() if attn_mask.dtype == torch.bool else attn_mask
    if is_causal:
        bias = bias + torch.ones(query.size(2), key.size(2)).tril().log()
    return grouped(attention_weights(query, key, bias, scale) * kept, value)


def grouped_attention(query, key, value, attn_mask=None, is_causal=False, **options):
    if is_causal and attn_mask is not None and not TAKES_A_MASK_WITH_IS_CAUSAL:
        future = torch.full((query.shape[-2], key.shape[-2]), -torch.inf).triu(1)
        attn_mask, is_causal = attn_mask + future.to(attn_mask), False
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, is_causal=is_causal, enable_gqa=True, **options
    )
