"""The section on views of spec/order.md, in plain Python. It uses nothing of streamfmt."""

import itertools
import json
import math
import struct
from fractions import Fraction
from typing import NamedTuple

import xxhash

from tests.order.reference import derive, permute, subkey


class View(NamedTuple):
    fingerprint: str
    blocks: int
    samples: list  # of (block, sample)

    @property
    def layout(self):
        return [sum(own == block for own, _ in self.samples) for block in range(self.blocks)]

    @property
    def arrangement(self):
        order = sorted(range(len(self.samples)), key=lambda index: self.samples[index][0])
        return None if order == sorted(order) else order

    def child(self, samples, *items):
        text = json.dumps([self.fingerprint, *items], separators=(",", ":"))
        return View(xxhash.xxh3_128_hexdigest(text.encode()), self.blocks, samples)

    def slice(self, start, stop, step):
        chosen = range(len(self.samples))[start:stop:step]
        items = chosen[0] if chosen else 0, len(chosen), chosen.step if len(chosen) > 1 else 1
        return self.child([self.samples[index] for index in chosen], "slice", *items)

    def select(self, indices):
        indices = [index % len(self.samples) for index in indices]
        listed = xxhash.xxh3_128_hexdigest(struct.pack(f"<{len(indices)}q", *indices))
        return self.child([self.samples[index] for index in indices], "select", listed)

    def split(self, fractions, seed, by, part):
        counts = _counts(fractions, len(self.samples))
        members = [[i for i, (own, _) in enumerate(self.samples) if own == b] for b in range(self.blocks)]
        filled = [block for block in range(self.blocks) if members[block]]
        line = [filled[permute(i, len(filled), derive("split blocks", seed))] for i in range(len(filled))]
        parts = (
            _by_sample(members, line, counts, seed) if by == "sample" else _by_block(members, line, counts)
        )
        indices = sorted(parts[part]) if by == "block" or self.arrangement else parts[part]
        return self.child([self.samples[index] for index in indices], "split", by, seed, counts, part)

    def pack(self, seq_len, drop_last=True, whole=False, overflow="split", boundary_token=None):
        sequences = []
        for block, spans in self.plan(seq_len, drop_last, whole, overflow):
            tokens, positions = [], []
            for document, start, stop in spans:
                for place, token in enumerate(self.samples[document][1]["tokens"][start:stop]):
                    positions.append(positions[-1] + 1 if place and tokens[-1] != boundary_token else 0)
                    tokens.append(token)
            segments = [positions[: place + 1].count(0) for place in range(len(tokens))]
            columns = [tokens, positions, segments] if whole else [tokens, positions]
            sequences.append((block, [column + [0] * (seq_len - len(column)) for column in columns]))
        return self.child(
            sequences, "pack", "tokens", seq_len, *(["whole", overflow] if whole else [drop_last])
        )

    def plan(self, seq_len, drop_last, whole, overflow):
        """Return each sequence's block, and its spans as (document, start, stop)."""
        lengths = [len(sample["tokens"]) for _, sample in self.samples]
        if whole:
            return _whole([block for block, _ in self.samples], lengths, seq_len, overflow)
        stream = [(document, place) for document, length in enumerate(lengths) for place in range(length)]
        sequences = []
        for start in range(0, len(stream) - (seq_len - 1) * drop_last, seq_len):
            runs = [
                list(run) for _, run in itertools.groupby(stream[start : start + seq_len], lambda t: t[0])
            ]
            spans = [(*run[0], run[-1][1] + 1) for run in runs]
            sequences.append((self.samples[spans[0][0]][0], spans))
        return sequences


def _whole(blocks, lengths, seq_len, overflow):
    groups, tokens = [], 128 * seq_len
    for block in sorted(set(blocks)):
        pieces = [
            (document, start, min(start + seq_len, length))
            for document, length in enumerate(lengths)
            if blocks[document] == block and (length <= seq_len or overflow != "drop")
            for start in range(0, min(length, seq_len) if overflow == "truncate" else length, seq_len)
        ]
        if pieces:
            if tokens >= 128 * seq_len:
                groups.append((block, []))
                tokens = 0
            groups[-1][1].extend(pieces)
            tokens += sum(stop - start for _, start, stop in pieces)
    if tokens < 128 * seq_len and len(groups) > 1:
        _, last = groups.pop()
        groups[-1][1].extend(last)
    return [(block, spans) for block, pieces in groups for spans in _fit(pieces, seq_len)]


def _fit(pieces, seq_len):
    sizes = [stop - start for _, start, stop in pieces]

    def room(sequence):
        return seq_len - sum(sizes[piece] for piece in sequence)

    full, in_order = [[piece] for piece, size in enumerate(sizes) if size == seq_len], []
    for piece, size in enumerate(sizes):
        if size < seq_len:
            if not in_order or room(in_order[-1]) < size:
                in_order.append([])
            in_order[-1].append(piece)
    for divisor in (16, 4, 2, 1):
        broken = sorted(in_order, key=room, reverse=True)[: math.ceil(len(in_order) / divisor)]
        sequences = [list(sequence) for sequence in in_order if sequence not in broken]
        for piece in sorted(itertools.chain(*broken), key=lambda piece: (-sizes[piece], piece)):
            if fitting := [sequence for sequence in sequences if room(sequence) >= sizes[piece]]:
                min(fitting, key=room).append(piece)
            else:
                sequences.append([piece])
        padding = sum(map(room, sequences))
        if padding < seq_len or 128 * padding <= (len(full) + len(sequences)) * seq_len:
            break
    return [[pieces[piece] for piece in sequence] for sequence in sorted(map(sorted, full + sequences))]


def _counts(fractions, total):
    exact = [Fraction(fraction).limit_denominator(10**6) for fraction in fractions]
    scale = math.lcm(*(fraction.denominator for fraction in exact))
    weights = [int(fraction * scale) for fraction in exact]
    counts, rests = map(list, zip(*(divmod(total * weight, sum(weights)) for weight in weights)))
    favoured = sorted(range(len(weights)), key=lambda part: (-rests[part], -weights[part], part))
    for part in favoured[: total - sum(counts)]:
        counts[part] += 1
    return counts


def _by_sample(members, line, counts, seed):
    given, parts = [0] * len(members), []
    for count in counts:
        untaken, before, own = sum(map(len, members)) - sum(given), 0, {}
        for block in line if count else ():
            size, key = len(members[block]), subkey(derive("split rows", seed), block)
            after = before + size - given[block]
            share = after * count // untaken - before * count // untaken
            own[block] = [members[block][permute(given[block] + j, size, key)] for j in range(share)]
            given[block] += share
            before = after
        parts.append([index for block in sorted(own) for index in own[block]])
    return parts


def _by_block(members, line, counts):
    left, before, parts = [members[block] for block in line], 0, []
    for number, count in enumerate(counts):
        later, own = sum(other > 0 for other in counts[number + 1 :]), []
        while (count and not own) or (
            len(left) > later and before + len(left[0]) // 2 < sum(counts[: number + 1])
        ):
            before += len(left[0])
            own += left.pop(0)
        parts.append(own)
    return parts
