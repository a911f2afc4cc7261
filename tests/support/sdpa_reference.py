"""F.scaled_dot_product_attention: its formula, and one way to call it on every supported torch."""

import torch
import torch.nn.functional as F

TAKES_A_MASK_WITH_IS_CAUSAL = torch.__version__ < "2.14"


def exact_attention(query, key, value, attn_mask=None, is_causal=False, scale=None, kept=1):
    group = query.shape[1] // key.shape[1]
    key, value = (t.repeat_interleave(group, 1) for t in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        boolean = attn_mask.dtype == torch.bool
        scores = scores + (attn_mask.double().log() if boolean else attn_mask)
    if is_causal:
        scores = scores + torch.ones(scores.shape[-2:]).tril().log()
    blind = scores.isneginf().all(-1, keepdim=True)
    return (scores.masked_fill(blind, 0).softmax(-1) * ~blind * kept) @ value


def grouped_attention(query, key, value, attn_mask=None, is_causal=False, **options):
    if is_causal and attn_mask is not None and not TAKES_A_MASK_WITH_IS_CAUSAL:
        future = torch.full((query.shape[-2], key.shape[-2]), -torch.inf).triu(1)
        attn_mask, is_causal = attn_mask + future.to(attn_mask), False
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, is_causal=is_causal, enable_gqa=True, **options
    )
