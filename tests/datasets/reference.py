"""The section on views of spec/order.md, in plain Python. It uses nothing of streamfmt."""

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

    def pack(self, seq_len, drop_last):
        stream = [
            (block, document, token)
            for document, (block, sample) in enumerate(self.samples)
            for token in sample["tokens"]
        ]
        sequences = []
        for start in range(0, len(stream), seq_len):
            blocks, documents, tokens = zip(*stream[start : start + seq_len])
            positions = [documents[:place].count(own) for place, own in enumerate(documents)]
            padding = [0] * (seq_len - len(tokens))
            if not (padding and drop_last):
                sequences.append((blocks[0], [[*tokens, *padding], positions + padding]))
        return self.child(sequences, "pack", "tokens", seq_len, drop_last)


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
