"""spec/order.md in plain Python, one sample at a time. It imports nothing of streamfmt."""

import hashlib
import itertools
import math
from fractions import Fraction

G, A, B = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
WORD = 2**64


def derive(*parts):
    text = "".join(f"s{len(p.encode()):x}:{p}" if isinstance(p, str) else f"i{p:x};" for p in parts)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def subkey(key, n):
    z = (key + (n + 1) * G) % WORD
    z = (z ^ (z >> 30)) * A % WORD
    z = (z ^ (z >> 27)) * B % WORD
    return z ^ (z >> 31)


def permute(i, size, key):
    if size <= 16:
        for last in range(1, size):
            key, other = divmod(key, last + 1)
            i = {last: other, other: last}.get(i, i)
        return i

    def noise(x, r):
        z = (x + key + r * G) * A % WORD
        return (z ^ (z >> 32)) * B % WORD

    bits = (size - 1).bit_length() // 2
    rows = ((size - 1) >> bits) + 1
    while True:
        row, column = divmod(i, 2**bits)
        for r in (0, 2, 4, 6):
            row = (row + ((noise(column, r) >> 32) * rows >> 32)) % rows
            column ^= noise(row, r + 1) >> (64 - bits)
        i = (row << bits) + column
        if i < size:
            return i


def turns(key, count):
    m = (count - 1).bit_length()
    words = [subkey(key, n) for n in range(2**m // 64 + 1)]
    result = []
    for t in range(2**m):
        x = 0
        for k in range(m):
            n = 2**k + t % 2**k
            x = 2 * x + ((t >> k ^ words[n // 64] >> n % 64) & 1)
        if x < count:
            result.append(x)
    return result


def shuffled_draws(sizes, lanes, source_key):
    """Yield the index and the lane of each draw of one source, for ever."""
    length, filled = sum(sizes), [block for block, size in enumerate(sizes) if size]
    lanes = min(lanes, length)
    bound = [j * length // lanes for j in range(lanes + 1)]
    rounds = -(-length // lanes)
    for p in itertools.count():
        key = subkey(derive(source_key, "samples"), p)
        if len(filled) == 1 or (len(filled) <= lanes and length <= 256):
            samples = [permute(i, length, key) for i in range(length)]
        else:
            starts = [0, *itertools.accumulate(sizes)]
            seats = _routes(sizes, filled, bound, source_key, p)
            samples = [starts[b] + permute(o, sizes[b], subkey(key, b)) for b, o in seats]
        for r in range(rounds):
            for j in turns(subkey(derive(source_key, "turns"), p * rounds + r), lanes):
                if bound[j] + r < bound[j + 1]:
                    yield samples[bound[j] + r], j


def _routes(sizes, filled, bound, source_key, p):
    lanes = len(bound) - 1
    k = derive(source_key, "line") if len(filled) > 4 * lanes else derive(source_key, "line", p)
    listed = filled[k % len(filled) :] + filled[: k % len(filled)]
    before = dict(zip(listed, [0, *itertools.accumulate(sizes[b] for b in listed)]))
    line = [b for j in turns(subkey(k, 0), lanes) for b in listed if bound[j] <= before[b] < bound[j + 1]]
    seats = [(b, o) for b in line for o in range(sizes[b])]
    for j in range(lanes):
        pieces = [list(g) for _, g in itertools.groupby(seats[bound[j] : bound[j + 1]], lambda seat: seat[0])]
        for i in range(len(pieces)):
            yield from pieces[permute(i, len(pieces), subkey(derive(source_key, "routes", p), j))]


def interleave(phases, count):
    """Return the source of each of the first `count` slots. `phases` maps first slots to whole weights."""
    sources, debts = [], [Fraction(0)] * len(phases[0])
    for start, stop in itertools.pairwise([*(start for start in sorted(phases) if start < count), count]):
        weights = phases[start]
        dealt = _deal(0, len(weights), stop - start, weights, debts, start)
        sources += dealt
        debts = [
            debt + Fraction(len(dealt) * weight, sum(weights)) - dealt.count(source)
            for source, (debt, weight) in enumerate(zip(debts, weights))
        ]
    return sources


def _deal(lo, hi, count, weights, debts, start):
    if hi - lo == 1 or not count:
        return [lo] * count
    light, heavy = slice(lo, (lo + hi) // 2), slice((lo + hi) // 2, hi)
    if sum(weights[heavy]) < sum(weights[light]):
        light, heavy = heavy, light
    a, t = Fraction(sum(weights[light]), sum(weights[lo:hi])).as_integer_ratio()
    debt, key = math.floor(t * sum(debts[light]) - a * sum(debts[lo:hi])), derive("fork", start, lo, hi)

    def h(k):
        return subkey(key, k) >> 1

    def edge(k):
        return (k * t - debt + h(k) % a) // a

    picks = (max(k, edge(k) + h(k) // a % (edge(k + 1) - edge(k))) for k in itertools.count())
    picked = set(itertools.takewhile(lambda pick: pick < count, picks)) if a else set()
    lights = iter(_deal(light.start, light.stop, len(picked), weights, debts, start))
    heavies = iter(_deal(heavy.start, heavy.stop, count - len(picked), weights, debts, start))
    return [next(lights if slot in picked else heavies) for slot in range(count)]


def mixed_sources(lengths, schedule, length, run_length, epochs):
    """Return the source of each position of some epochs. `schedule` holds whole weights, or is None."""
    runs, tails = -(-length // run_length), []
    if schedule is None and length == sum(lengths) and any(n % run_length for n in lengths):
        phases = {0: [n // run_length for n in lengths]}
        runs = sum(phases[0])
        tails = [source for source, n in enumerate(lengths) for _ in range(n % run_length)]
    else:
        phases, last = {}, None
        for x, weights in sorted((schedule or {0: lengths}).items()):
            lowest = [weight // math.gcd(*weights) for weight in weights]
            if lowest != last:
                phases[x // length * runs + math.ceil(Fraction(x % length, run_length))] = last = lowest
    slots = interleave(phases, epochs * runs)
    return [
        source
        for e in range(epochs)
        for source in ([s for s in slots[e * runs : (e + 1) * runs] for _ in range(run_length)] + tails)[
            :length
        ]
    ]


def mixed_lanes(lengths, schedule, shuffle_blocks):
    """Return each source's number of lanes."""
    most, lanes = min(shuffle_blocks, 65536), []
    for source in range(len(lengths)):
        x = most * max(Fraction(w[source], sum(w)) for w in (schedule or {0: lengths}).values())
        lanes.append(min(most, next(2**n for n in itertools.count(3) if 2 * 4**n >= x**2)) if x else 0)
    return lanes


def shuffled_samples(layouts, sources, lanes, seed):
    """Return the source, index and lane of each position since the start of training."""
    chains = [
        shuffled_draws(sizes, count, derive("source", seed, source))
        for source, (sizes, count) in enumerate(zip(layouts, lanes))
    ]
    return [(source, *next(chains[source])) for source in sources]


def bearing(lane, lanes, seed, epoch, position):
    return (lane * 65536 + (subkey(derive("bearings", seed, epoch), position) >> 48)) // lanes


def seat(positions, bearings, ranks, ranks_per_node, batch_size):
    """Return each rank's positions in one step."""
    seats = sorted(positions, key=lambda position: (bearings[position], position))
    width = ranks_per_node * batch_size
    seats = [position for first in range(0, len(seats), width) for position in sorted(seats[first:][:width])]
    seats += [positions[n % len(positions)] for n in range(len(positions), ranks * batch_size)]
    return [seats[rank * batch_size :][:batch_size] for rank in range(ranks)]


def shifted(schedule, trained):
    """Return a schedule as it goes on after `trained` samples."""
    return {max(start - trained, 0): weights for start, weights in sorted(schedule.items())}


def changed_draws(lengths, schedule, length, run_length, shuffle, change, epochs):
    """Return the position of a change, and the (source, draw) pairs of the rest of its epoch and later ones.

    `change` has the saved `position`, the samples `trained`, and each source's `draws` and `in_epoch`.
    """
    draws = list(change["draws"])
    if schedule is None and length == sum(lengths):
        left = [-d % max(n, 1) or (0 if e else n) for n, d, e in zip(lengths, draws, change["in_epoch"])]
        position = length - sum(left)
        rest = mixed_sources(left, None, sum(left), run_length, 1) if any(left) else []
        later = mixed_sources(lengths, None, length, run_length, epochs)
    else:
        position, phases = min(change["position"], length), schedule or {0: lengths}
        size, trained = length - position, change["trained"] if shuffle else position
        rest = mixed_sources(lengths, shifted(phases, trained), size, run_length, 1) if size else []
        later = mixed_sources(lengths, shifted(phases, trained + size), length, run_length, epochs)
    if not shuffle:
        later = mixed_sources(lengths, schedule, length, run_length, 1) * epochs
    result = []
    for sources in [rest, *(later[e * length : (e + 1) * length] for e in range(epochs))]:
        result.append([])
        for source in sources:
            result[-1].append((source, draws[source]))
            draws[source] += 1
        if not shuffle:
            draws = [0] * len(lengths)
    return position, result


def index_of(sizes, lanes, seed, number, shuffle, draw):
    """Return the index of one draw of a source."""
    if not shuffle:
        return draw % sum(sizes)
    return next(itertools.islice(shuffled_draws(sizes, lanes, derive("source", seed, number)), draw, None))[0]


def unseen(sizes, lanes, seed, number, shuffle, draws):
    """Return the indices that the pass of a source's next draw has yet to deliver, rising."""
    length = sum(sizes)
    if not shuffle:
        return list(range(draws % length, length))
    chain = shuffled_draws(sizes, lanes, derive("source", seed, number))
    return sorted(index for index, _ in itertools.islice(chain, draws, (draws // length + 1) * length))


def flattened(lengths, inner, outer):
    """Return the whole weights of a mixture of two: a mixture of all sources but the last, and the last."""
    inner = inner or lengths[:-1]
    outer = outer or [sum(n for n, weight in zip(lengths, inner) if weight), lengths[-1]]
    weights = [outer[0] * weight for weight in inner] + [outer[1] * sum(inner)]
    return [weight // math.gcd(*weights) for weight in weights]
