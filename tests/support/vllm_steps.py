"""The bookkeeping of a step, which later releases of vLLM's CPU runner leave to C++. These have vLLM's names.

`rows` has each request's row in the runner's tables, and `starts` where its tokens lie in the step.
"""

import torch


def _tokens(rows, starts):
    """For each token of the step, its request's row and its place among that request's tokens."""
    counts = starts[: len(rows) + 1].diff().long()
    firsts = starts[: len(rows)].long().repeat_interleave(counts)
    return rows.long().repeat_interleave(counts), torch.arange(len(firsts)) - firsts


def gather_block_table_cpu(tables, gathered, rows, *_):
    gathered[: len(rows)] = tables[rows.long()]


def compute_slot_mapping_cpu(tables, slots, rows, starts, positions, size, is_enabled, padding):
    owners, _ = _tokens(rows, starts)
    own = positions[: len(owners)].long()
    slots.fill_(padding)
    if is_enabled:
        slots[: len(owners)] = tables[owners, own // size] * size + own % size


def prepare_prefill_inputs_cpu(input_ids, _, rows, starts, texts, prompt_lengths, computed):
    owners, places = _tokens(rows, starts)
    input_ids[: len(owners)] = texts[owners, computed[owners] + places]


def prepare_pos_seq_lens_cpu(rows, starts, computed, positions, lengths):
    owners, places = _tokens(rows, starts)
    positions[: len(owners)] = computed[owners] + places
    lengths.zero_()[: len(rows)] = computed[rows.long()] + starts[: len(rows) + 1].diff()


def combine_sampled_and_draft_tokens_cpu(input_ids, rows, sampled, starts, lengths, prompt_lengths, *_):
    lasts, own = starts[1 : len(rows) + 1].long() - 1, rows.long()
    is_decoding = lengths[: len(rows)] > prompt_lengths[own]
    input_ids[lasts[is_decoding]] = sampled[own[is_decoding]].flatten().to(input_ids.dtype)
    return lasts


def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


def post_update_cpu(rows, computed, last, _, sampled, counts, rejected, starts, texts, lengths):
    has_token = (rows >= 0) & (counts > 0)
    own, tokens = rows[has_token].long(), sampled[has_token, 0]
    last.view(-1)[own], texts[own, lengths[own].long()] = tokens.to(last.dtype), tokens.to(texts.dtype)
    lengths[own] += 1
    if starts is not None:
        steps = starts[: len(rows) + 1].diff() - rejected
        computed[rows[rows >= 0].long()] += steps[rows >= 0]
