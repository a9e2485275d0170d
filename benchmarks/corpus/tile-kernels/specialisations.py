"""Every factory of tile-kernels 1.0.0 at least once, and all the calls that its transpose and engram tests make."""

import itertools

import tilelang.language as T
import torch
from tile_kernels.engram import engram_fused_weight_kernel, engram_gate_kernel
from tile_kernels.engram.engram_grad_w_reduce_kernel import get_engram_grad_w_reduce_kernel
from tile_kernels.engram.engram_hash_kernel import get_engram_hash_kernel
from tile_kernels.mhc import (
    expand_kernel,
    head_compute_mix_kernel,
    multilayer_recompute_kernel,
    norm_fn_kernel,
    post_kernel,
    pre_apply_mix_kernel,
    pre_big_fuse_kernel,
    pre_split_mixes_kernel,
    sinkhorn_kernel,
)
from tile_kernels.moe import (
    aux_fi_kernel,
    expand_to_fused_kernel,
    get_fused_mapping_kernel,
    group_count_kernel,
    inplace_unique_group_indices_kernel,
    mask_indices_by_tp_kernel,
    normalize_weight_kernel,
    reduce_fused_kernel,
    top2_sum_gate_kernel,
    topk_gate_kernel,
    topk_sum_and_topk_group_idx_kernel,
)
from tile_kernels.quant import (
    cast_back_e5m6_kernel,
    cast_back_kernel,
    per_block_cast_kernel,
    per_block_cast_lossless_kernel,
    per_channel_cast_and_transpose_kernel,
    per_channel_cast_fused_kernel,
    per_token_cast_kernel,
    per_token_cast_to_e5m6_kernel,
    swiglu_backward_and_per_token_cast_kernel,
    swiglu_forward_and_per_channel_cast_and_transpose_kernel,
    swiglu_forward_and_per_token_cast_kernel,
)
from tile_kernels.quant.common import CastInputConfig, CastOutputConfig
from tile_kernels.transpose.batched_transpose_kernel import get_batched_transpose_kernel

SMS = 132  # An H100 SXM and an H200 have this many multiprocessors.
HIDDEN = 4096
STREAMS = 4
TOP_K = 8
EXPERTS = 32
EPS = 1e-6

# Transpose
for rows, columns, dtype in itertools.product((0, 64), (0, 64), (T.bfloat16, T.float8_e4m3fn, T.float32)):
    get_batched_transpose_kernel(rows, columns, dtype)

# Engram
get_engram_hash_kernel(max_ngram_size=3, num_ngram_layers=2, num_embed_table_per_ngram=8)
for size in (2048, 2560, 3072, 4096, 6144, 7168):
    strides = (STREAMS * size, size, size)
    engram_fused_weight_kernel.get_engram_fused_weight_kernel(size, STREAMS)
    engram_gate_kernel.get_engram_gate_fwd_kernel(size, 1e-20, size**-0.5, *strides, SMS, EPS, STREAMS, True)
    engram_gate_kernel.get_engram_gate_fwd_kernel(size, 1e-20, size**-0.5, *strides, SMS, EPS, STREAMS, False)
    engram_gate_kernel.get_engram_gate_bwd_kernel(size, size**-0.5, *strides, SMS, EPS, STREAMS)
    get_engram_grad_w_reduce_kernel(size, SMS, STREAMS)

# Manifold hyper-connections
mixes = STREAMS * (STREAMS + 2)
width = STREAMS * HIDDEN
expand_kernel.expand_to_mhc_fwd_tl(HIDDEN, STREAMS)
expand_kernel.expand_to_mhc_bwd_tl(HIDDEN, STREAMS)
head_compute_mix_kernel._mhc_head_compute_mix_fwd(STREAMS, EPS, token_block_size=32)
head_compute_mix_kernel._mhc_head_compute_mix_bwd(STREAMS, token_block_size=32, num_sms=SMS)
multilayer_recompute_kernel._mhc_multilayer_recompute_kernel(STREAMS, HIDDEN, num_layers=3, num_post=2)
norm_fn_kernel._mhc_fn_normw_merge_fwd(mixes, width)
norm_fn_kernel._mhc_fn_normw_merge_bwd(mixes, width)
norm_fn_kernel._mhc_pre_norm_fn_fwd_mul(mixes, 1, width)
norm_fn_kernel._mhc_pre_norm_fn_bwd_mul(mixes, 1, width)
norm_fn_kernel._mhc_pre_norm_fn_fwd_norm(mixes, 1, width, EPS, n_splits=1)
norm_fn_kernel._mhc_pre_norm_fn_bwd_norm(mixes, 1, width, EPS)
post_kernel._mhc_post_fwd(STREAMS, HIDDEN)
post_kernel._mhc_post_bwd(STREAMS, HIDDEN)
pre_apply_mix_kernel._mhc_pre_apply_mix_fwd(STREAMS, HIDDEN)
pre_apply_mix_kernel._mhc_pre_apply_mix_bwd(STREAMS, HIDDEN)
pre_big_fuse_kernel._mhc_pre_big_fuse(HIDDEN, EPS, EPS, EPS, 1.0, sinkhorn_repeat=10, n_splits=1, mhc_mult=STREAMS)
pre_split_mixes_kernel._mhc_pre_split_mixes_fwd(STREAMS, 1.0, EPS, token_block_size=32)
pre_split_mixes_kernel._mhc_pre_split_mixes_bwd(STREAMS, 1.0, token_block_size=32, num_sms=SMS)
sinkhorn_kernel._mhc_sinkhorn_fwd(STREAMS, token_block_size=1, repeat=10, eps=EPS)
sinkhorn_kernel._mhc_sinkhorn_bwd(STREAMS, token_block_size=32, repeat=10, eps=EPS)

# Mixture of experts
aux_fi_kernel.get_aux_fi_kernel(TOP_K, EXPERTS, SMS)
expand_to_fused_kernel.get_expand_to_fused_kernel(HIDDEN, TOP_K, None, None, None, T.bfloat16, T.bfloat16)
get_fused_mapping_kernel.get_get_fused_mapping_kernel(EXPERTS, TOP_K, alignment=128, num_sms=SMS)
group_count_kernel.get_group_count_kernel(TOP_K, EXPERTS, SMS)
inplace_unique_group_indices_kernel.get_inplace_unique_group_indices_kernel(TOP_K, 64, SMS)
mask_indices_by_tp_kernel.get_mask_indices_by_tp_kernel(TOP_K, T.int64)
normalize_weight_kernel.get_normalize_weight_kernel(TOP_K)
reduce_fused_kernel.get_reduce_fused_kernel(HIDDEN, TOP_K, T.bfloat16, T.bfloat16, False, True, False)
top2_sum_gate_kernel.get_top2_sum_gate_kernel(0, 6, 0, 0, 72, False, False, True, False)
topk_gate_kernel.get_topk_gate_kernel(num_experts=72, num_topk=6)
topk_sum_and_topk_group_idx_kernel.get_topk_sum_and_topk_group_idx_kernel(4, 18, num_topk_groups=2, num_topk_sum=1)

# Quantisation
plain = CastInputConfig(torch.bfloat16, with_sf=False)
by_token = CastOutputConfig(sf_block=(1, 128))
by_channel = CastOutputConfig(sf_block=(128, 1))
to_e5m6 = CastOutputConfig(torch.uint32, (1, HIDDEN), custom_clamp_min_value=1e-4)
from_fp4 = CastInputConfig(torch.int8, (1, 32))
cast_back_e5m6_kernel.get_cast_back_e5m6_kernel(HIDDEN, CastInputConfig(torch.uint8, (1, HIDDEN)), T.bfloat16)
cast_back_kernel.get_cast_back_kernel(HIDDEN, CastInputConfig(sf_block=(1, 128)), T.bfloat16)
per_block_cast_kernel.get_per_block_cast_kernel(HIDDEN, plain, CastOutputConfig(sf_block=(128, 128)))
per_block_cast_lossless_kernel.get_per_block_cast_lossless_kernel(
    HIDDEN, HIDDEN, from_fp4, CastOutputConfig(sf_block=(1, 128), round_sf=True)
)
per_channel_cast_and_transpose_kernel.get_per_channel_cast_and_transpose_kernel(HIDDEN, T.bfloat16, by_channel)
per_channel_cast_fused_kernel.get_per_channel_cast_fused_kernel(HIDDEN, False, plain, by_channel)
per_token_cast_kernel.get_per_token_cast_kernel(HIDDEN, HIDDEN, plain, by_token)
per_token_cast_to_e5m6_kernel.get_per_token_cast_to_e5m6_kernel(HIDDEN, HIDDEN, plain, to_e5m6)
swiglu_backward_and_per_token_cast_kernel.get_swiglu_backward_and_per_token_cast_kernel(HIDDEN, by_token, False)
swiglu_forward_and_per_channel_cast_and_transpose_kernel.get_swiglu_forward_and_per_channel_cast_and_transpose_kernel(
    HIDDEN, False, False, T.bfloat16, by_channel, None
)
swiglu_forward_and_per_token_cast_kernel.get_swiglu_forward_and_per_token_cast_kernel(
    HIDDEN, True, True, False, False, T.bfloat16, by_token, None
)
